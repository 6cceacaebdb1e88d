"""One HTML file for a report or a verdict: no script, and nothing loaded from elsewhere."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import jinja2

from everytoken import __version__
from everytoken.errors import UserError
from everytoken.files import is_json_name, write_file
from everytoken.judge.compare import Comparison, prepare
from everytoken.judge.gate import Gate
from everytoken.judge.render import plots, tables, units
from everytoken.judge.report import Report, by_tier
from everytoken.judge.runs.run import Run
from everytoken.meter.formulas import TIERS

_DIFFERENCES_SHOWN = 15
_SMALLEST_REACH, _LARGEST_REACH = 0.05, 3.0


class _Bar(NamedTuple):
    """A change and its interval, in percent of a track whose middle is no change."""

    point: float
    low: float
    high: float
    tone: str


def render(template: str, **values: object) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("everytoken.judge.render"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(frame=plots, units=units, version=__version__)
    return environment.get_template(template).render(**values).encode(errors="replace")


def _drawn(candidates: Iterable[plots.Plot | None]) -> list[plots.Plot]:
    return [plot for plot in candidates if plot]


def report_page(report: Report, run: Run) -> bytes:
    tiers = {
        name: (f"tier{TIERS.index(name)}" if name in TIERS else "baseline", part)
        for name, part in by_tier(run).items()
    }
    drawn = [
        plots.distribution("Time to first token", "ttft_s", tiers, report.slo_ttft_s),
        plots.distribution("Time per output token", "tpot_s", tiers, report.slo_tpot_s),
        plots.ttft_by_length(tiers),
        plots.distribution("Inter-token latency", "itl_s", tiers),
        plots.ttft_over_time(run, tiers),
        plots.throughput_over_time(run),
    ]
    return render(
        "report.html",
        report=report,
        plots=_drawn(drawn),
        throughput=tables.throughput_table(report),
        outcomes=tables.outcome_table(report),
        latency=tables.latency_table(report),
    )


def _bars(comparison: Comparison) -> list[_Bar | None]:
    """One for each row of the table of changes, all on one scale."""
    changes = [change for _, _, change in tables.shown_changes(comparison)]
    sizes = [abs(edge) for c in changes for edge in (c.change or 0, *(c.interval or ()))]
    reach = min(max([_SMALLEST_REACH, *sizes]), _LARGEST_REACH)
    bars: list[_Bar | None] = []
    for change in changes:
        if change.change is None:
            bars.append(None)
            continue
        figures = (change.change, *(change.interval or (change.change, change.change)))
        point, low, high = (round(50 + 48 * max(-1, min(1, f / reach)), 1) for f in figures)
        bars.append(_Bar(point, low, high, tables.finding_cell(change).tone))
    return bars


def _comparison_plots(
    comparison: Comparison, baseline: Run, candidate: Run, gate: Gate
) -> list[plots.Plot]:
    runs, gate, _ = prepare(baseline, candidate, gate)

    def sides(*ranges: tuple[float, float]) -> dict[str, tuple[str, Run]]:
        names = ("baseline", "candidate")
        return {name: (name, run.within(*ranges)) for name, run in zip(names, runs, strict=True)}

    drawn = []
    for name, tier in gate.tiers.items():
        limit_s = comparison.tiers[name].ttft_p99_limit_s
        title = f"Time to first token, {name}"
        drawn.append(plots.distribution(title, "ttft_s", sides(tier.prompt_tokens), limit_s))
    judged = sides(*gate.ranges)
    limit_s = comparison.tpot.limit_s if comparison.tpot else None
    drawn.append(plots.distribution("Time per output token, all tiers", "tpot_s", judged, limit_s))
    drawn.append(plots.ttft_by_length(judged))
    # Gaps are tallied by the standard tiers, which a gate's own may cut across.
    drawn.append(plots.distribution("Inter-token latency", "itl_s", sides((0, math.inf))))
    return _drawn(drawn)


def comparison_page(comparison: Comparison, gate: Gate, runs: tuple[Run, Run] | None) -> bytes:
    """Without the runs, the page has its tables and no plots."""
    accuracy, outputs = comparison.accuracy, comparison.outputs
    return render(
        "comparison.html",
        comparison=comparison,
        score=tables.headline(comparison),
        sla=tables.sla_table(comparison),
        changes=tables.change_table(comparison),
        bars=_bars(comparison),
        accuracy=accuracy and tables.coefficient_table(accuracy),
        outputs=outputs and tables.output_table(outputs, _DIFFERENCES_SHOWN),
        plots=_comparison_plots(comparison, *runs, gate) if runs else [],
    )


def write_page(path: Path, page: bytes) -> None:
    # `--html RUN.json` is an easy slip, and would replace a measurement with its picture.
    if is_json_name(path):
        raise UserError(f"--html {path}: that is the name of a JSON file; end it in .html")
    write_file(path, page)
