"""Prints a report."""

from everytoken.render import tables, usage_tables
from everytoken.render.terminal import Page
from everytoken.report.result import Report


def print_report(report: Report) -> None:
    page = Page()
    count = report.total.requests
    facts = [f"{count:,} requests", *report.models[:3]]
    if report.untraced:
        facts[0] = f"{count + report.untraced:,} requests, of which {count:,} are traced"
    if report.skipped:
        facts.append(f"{report.skipped:,} warm-ups skipped")
    page.say(f"{report.run}: {', '.join(facts)}", "bold")
    if report.selection:
        page.say(f"Only {report.selection}.")
    if coverage := usage_tables.coverage(report):
        page.say(coverage, "yellow")
    page.line()
    for table in (
        *usage_tables.usage_tables(report, report.groups),
        tables.throughput_table(report),
        tables.outcome_table(report),
        tables.cause_table(report.causes),
        tables.latency_table(report),
        usage_tables.engine_table(report),
    ):
        if table.rows:
            page.table(table)
    page.warnings(report.warnings)
