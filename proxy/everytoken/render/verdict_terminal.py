"""Prints a verdict."""

from everytoken.gate.outputs import Outputs
from everytoken.gate.verdict import Comparison
from everytoken.render import tables, verdict_tables
from everytoken.render.terminal import Page, _text

_DIFFERENCES_SHOWN = 5
_STYLES = {"pass": "bold green", "fail": "bold red", "unknown": "bold yellow"}


def _print_outputs(page: Page, outputs: Outputs, most: int) -> None:
    page.say(verdict_tables.output_title(outputs), "bold")
    for difference in outputs.differences[:most]:
        choice = f", choice {difference.choice}" if difference.choice else ""
        page.say(
            f"{difference.candidate_request}{choice} parts from {difference.baseline_request} "
            f"after {difference.position:,} {outputs.unit}(s)"
        )
        text = verdict_tables.excerpt_of(difference)
        for side, own in (("baseline ", text.baseline), ("candidate", text.candidate)):
            rest = _text(own, "bold") if own else _text("(ended)", "dim")
            page.line(_text(f"  {side}"), _text(text.lead_in, "dim") + rest)
    shown = len(outputs.differences[:most])
    if note := verdict_tables.output_note(
        outputs, shown=shown, way_to_all="--answers N shows more"
    ):
        page.say(note, "dim")
    page.line()


def print_comparison(comparison: Comparison, *, answers: int | None = None) -> None:
    """`answers` is how many changed ones to show."""
    page = Page()
    style = _STYLES[comparison.verdict]
    page.say(f"{comparison.summary}.", style)
    page.line()
    names = f"{comparison.candidate} against {comparison.baseline}"
    why = f", because {comparison.chosen_because}" if comparison.chosen_because else ""
    page.line(_text(f"{names},", "bold"), _text(f"gate {comparison.gate}{why}"))
    if comparison.selection:
        page.say(f"Of the baseline, only {comparison.selection}.")
    page.line()
    for table in (
        verdict_tables.group_table(comparison),
        verdict_tables.change_table(comparison),
        verdict_tables.sla_table(comparison),
        tables.cause_table(comparison.causes, "Why the candidate's requests failed"),
        verdict_tables.behaviour_table(comparison),
    ):
        if table.rows:
            page.table(table)
    if comparison.outputs:
        _print_outputs(page, comparison.outputs, _DIFFERENCES_SHOWN if answers is None else answers)
    if comparison.accuracy:
        page.table(verdict_tables.coefficient_table(comparison.accuracy))
    if lines := verdict_tables.beyond_the_verdict(comparison):
        page.say(verdict_tables.NOT_JUDGED, "bold")
        for line in lines:
            page.say(f"  {line}")
        page.line()
    if comparison.warnings:
        page.warnings(comparison.warnings)
        page.line()
    words = f"under {comparison.gate}"
    if headline := verdict_tables.headline(comparison):
        name, figure, details = headline
        words = f"{name} {figure}" + (f" ({'; '.join(details)})" if details else "")
    page.line(_text(comparison.verdict.upper(), style), _text(words))
    for reason in comparison.reasons:
        page.say(f"  {reason}")
    if comparison.verdict == "fail" and (keys := verdict_tables.broken_keys(comparison)):
        page.say(f"A gate file sets these limits as {', '.join(keys)}.", "dim")
