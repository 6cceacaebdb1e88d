"""The page of a report."""

from collections.abc import Sequence
from dataclasses import replace

from everytoken.meter.formulas import TIERS
from everytoken.render import plots, tables, usage_tables
from everytoken.render.html import render
from everytoken.render.trend import trend_plots
from everytoken.report.figures import by_tier
from everytoken.report.groups import groups_of
from everytoken.report.keys import Key, keys_of
from everytoken.report.result import Report
from everytoken.report.trend import trend_of
from everytoken.store.run import Run

_PLOTTED = (
    *("started_at", "outcome", "size", "prompt_tokens", "is_summary"),
    *("ttft_s", "tpot_s", "more_tpots_s"),
)


def report_page(report: Report, run: Run, by: Sequence[Key]) -> bytes:
    """Without keys, a run that names tenants is shown by tenant."""
    groups = report.groups
    if not by and report.tenants:
        groups = groups_of(run, by := keys_of(["tenant"]))
    plotted = replace(run, rows=run.rows.select(_PLOTTED))  # each tier gets a copy
    tiers = {
        name: (f"tier{TIERS.index(name)}" if name in TIERS else "baseline", part)
        for name, part in by_tier(plotted).items()
    }
    drawn = [
        plots.distribution("Time to first token", "ttft_s", tiers, report.slo_ttft_s),
        plots.distribution("Time per output token", "tpot_s", tiers, report.slo_tpot_s),
        plots.ttft_by_length(tiers),
        plots.distribution("Inter-token latency", "itl_s", tiers),
    ]
    trend = trend_of(run, next((key for key in by if not key.is_time), None))
    if not trend:
        drawn.append(plots.ttft_over_time(run, tiers))
        drawn.append(plots.throughput_over_time({"all tiers": ("ink", run)}))
    shown = [
        tables.cause_table(report.causes),
        *usage_tables.usage_tables(report, groups),
        usage_tables.engine_table(report),
        tables.throughput_table(report),
        tables.outcome_table(report),
    ]
    # It leads, unless the trend does.
    shown.insert(-1 if trend else 1, tables.latency_table(report))
    return render(
        "report.html",
        report=report,
        coverage=usage_tables.coverage(report),
        trend=list(filter(None, trend_plots(trend))) if trend else [],
        tables=[table for table in shown if table.rows],
        plots=list(filter(None, drawn)),
        exact=report.exact,
    )
