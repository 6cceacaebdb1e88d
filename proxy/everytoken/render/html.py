"""One HTML file for a report or a verdict: no script, and nothing loaded from elsewhere."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import jinja2

from everytoken import __version__, units
from everytoken.errors import UserError
from everytoken.files import is_json_name, write_file
from everytoken.gate.gate import Gate, ServiceGate
from everytoken.gate.matching import Runs
from everytoken.gate.service.judge import ranges_of
from everytoken.gate.verdict import WOULD_FAIL, Comparison
from everytoken.render import plots, tables, verdict_tables
from everytoken.store.run import TIER_RANGES, Run

_SMALLEST_REACH, _LARGEST_REACH = 0.05, 3.0


class _Bar(NamedTuple):
    """A change and its interval, in percent of a track whose middle is no change."""

    point: float
    low: float
    high: float
    tone: str


def render(template: str, **values: object) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("everytoken.render"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(frame=plots, units=units, version=__version__)
    return environment.get_template(template).render(**values).encode(errors="replace")


def _drawn(candidates: Iterable[plots.Plot | None]) -> list[plots.Plot]:
    return [plot for plot in candidates if plot]


def _bars(comparison: Comparison) -> list[_Bar | None]:
    """One for each row of the table of changes, all on one scale."""
    changes = [change for _, _, change in verdict_tables.shown_changes(comparison)]
    sizes = [abs(edge) for c in changes for edge in (c.change or 0, *(c.interval or ()))]
    reach = min(max([_SMALLEST_REACH, *sizes]), _LARGEST_REACH)
    bars: list[_Bar | None] = []
    for change in changes:
        if change.change is None:
            bars.append(None)
            continue
        figures = (change.change, *(change.interval or (change.change, change.change)))
        point, low, high = (round(50 + 48 * max(-1, min(1, f / reach)), 1) for f in figures)
        bars.append(_Bar(point, low, high, verdict_tables.finding_cell(change).tone))
    return bars


def _comparison_plots(comparison: Comparison, runs: Runs, gate: Gate) -> list[plots.Plot]:
    whole = {
        name: (name, run) for name, run in zip(("baseline", "candidate"), runs.both, strict=True)
    }

    def sides(ranges: list[tuple[float, float]]) -> dict[str, tuple[str, Run]]:
        return {name: (colour, run.within(*ranges)) for name, (colour, run) in whole.items()}

    if isinstance(gate, ServiceGate):
        ranges, judged = ranges_of(gate), whole
    else:
        ranges = {name: [(gate.named_ranges or TIER_RANGES)[name]] for name in comparison.tiers}
        judged = sides([edges for (edges,) in ranges.values()])
    drawn = []
    for name, tier in comparison.tiers.items():
        title = f"Time to first token, {name}"
        drawn.append(
            plots.distribution(title, "ttft_s", sides(ranges[name]), tier.ttft_p99_limit_s)
        )
    limit_s = comparison.tpot.limit_s if comparison.tpot else None
    drawn.append(plots.distribution("Time per output token, all tiers", "tpot_s", judged, limit_s))
    drawn.append(plots.ttft_by_length(judged))
    # Gaps are tallied by the standard tiers, which a gate's own may cut across.
    if all(run.gaps for run in runs.both):
        drawn.append(plots.distribution("Inter-token latency", "itl_s", whole))
    if all(run.source == "traces" for run in runs.both):
        drawn.append(plots.throughput_over_time(whole))
    return _drawn(drawn)


def comparison_page(comparison: Comparison, gate: Gate, runs: Runs | None) -> bytes:
    """Without the runs, the page has its tables and no plots."""
    accuracy = comparison.accuracy
    is_doubtful = any(warning.startswith(WOULD_FAIL) for warning in comparison.warnings)
    return render(
        "comparison.html",
        comparison=comparison,
        tone="unknown" if is_doubtful and comparison.verdict == "pass" else comparison.verdict,
        runs=runs,
        score=verdict_tables.headline(comparison),
        sla=verdict_tables.sla_table(comparison),
        causes=tables.cause_table(comparison.causes, "Why the candidate's requests failed"),
        changes=verdict_tables.change_table(comparison),
        bars=_bars(comparison),
        behaviour=verdict_tables.behaviour_table(comparison),
        accuracy=accuracy and verdict_tables.coefficient_table(accuracy),
        words=verdict_tables,
        plots=_comparison_plots(comparison, runs, gate) if runs else [],
        exact=not runs or all(run.detailed for run in runs.both),
    )


def write_page(path: Path, page: bytes, *, inputs: Iterable[Path] = ()) -> None:
    """`--html RUN` is an easy slip, and must not replace a measurement with its picture."""
    if is_json_name(path):
        raise UserError(f"--html {path}: that is the name of a JSON file; end it in .html")
    if path.is_file() and any(file.exists() and path.samefile(file) for file in inputs):
        raise UserError(f"--html {path}: that is one of the inputs; give the page another name")
    write_file(path, page)
