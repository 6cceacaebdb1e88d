"""The page of a verdict."""

from typing import NamedTuple

from everytoken.gate.gate import Gate, ServiceGate
from everytoken.gate.matching import Runs
from everytoken.gate.service.groups import ranges_of
from everytoken.gate.verdict import WOULD_FAIL, Comparison
from everytoken.render import plots, tables, verdict_tables
from everytoken.render.html import render
from everytoken.store.run import TIER_RANGES, Run

_SMALLEST_REACH, _LARGEST_REACH = 0.05, 3.0


class _Bar(NamedTuple):
    """A change and its interval, in percent of a track whose middle is no change."""

    point: float
    low: float
    high: float
    tone: str


def _bars(comparison: Comparison) -> list[_Bar | None]:
    """One for each row of the table of changes, all on one scale."""
    changes = [change for _, _, change in verdict_tables.shown_changes(comparison)]
    # One vague figure must not shrink the bars of all the others.
    edges = [() if verdict_tables.is_vague(c) else c.interval or () for c in changes]
    sizes = [abs(e) for c, own in zip(changes, edges, strict=True) for e in (c.change or 0, *own)]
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
    return [plot for plot in drawn if plot]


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
        groups=verdict_tables.group_table(comparison),
        breaches=verdict_tables.breach_table(comparison),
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
