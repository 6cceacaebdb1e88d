"""Prints tables, JSON and accuracy results."""

import sys
from collections.abc import Iterable

import msgspec
from rich import box
from rich import table as rich_table
from rich.console import Console
from rich.text import Text

from everytoken.errors import printable
from everytoken.files import indented_json
from everytoken.render import tables
from everytoken.store.accuracy import AccuracyResult

_STYLES = {"": "", "good": "green", "bad": "red", "quiet": "dim", "warn": "yellow", "key": ""}
_ROWS_NAMED = 10


def _text(words: str, style: str = "") -> Text:
    """Request ids, model names and errors come from outside: none may steer the terminal."""
    words = printable(words)
    encoding = sys.stdout.encoding or "utf-8"
    return Text(words.encode(encoding, "backslashreplace").decode(encoding), style)


class Page:
    def __init__(self) -> None:
        # Wide enough that no figure is ever cut; a narrow terminal wraps the line itself.
        self._console = Console(width=400, highlight=False)

    def line(self, *parts: Text) -> None:
        self._console.print(*parts, soft_wrap=True)

    def say(self, words: str, style: str = "") -> None:
        self.line(_text(words, style))

    def table(self, table: tables.Table) -> None:
        self.line(_text(table.title, "bold"))
        if table.rows:
            grid = rich_table.Table(
                box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1)
            )
            for index, header in enumerate(table.headers):
                grid.add_column(_text(header), justify="left" if index in table.left else "right")
            for row in table.rows:
                grid.add_row(*(_text(cell.text, _STYLES[cell.tone]) for cell in row))
            for segments in self._console.render_lines(grid, pad=False):
                line = Text.assemble(*((s.text, s.style or "") for s in segments))
                line.rstrip()
                self.line(line)
        if table.note:
            self.line(_text(table.note.strip(), "dim"))
        self.line()

    def warnings(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            self.line(_text("warning:", "yellow"), _text(warning))


def print_json(result: msgspec.Struct) -> None:
    sys.stdout.buffer.write(indented_json(result))


def print_accuracy(result: AccuracyResult) -> None:
    page = Page()
    page.table(tables.task_table(result))
    errors = {name: task.errors for name, task in result.tasks.items()}
    if result.perplexity:
        errors["perplexity"] = result.perplexity.errors
    for name, causes in errors.items():
        for cause, count in causes.items():
            page.line(_text("failed:", "red"), _text(f"{count} in {name}: {cause}"))
    page.warnings(
        f"most answers in {name} ended at the token limit; if the model thinks first, turn "
        "that off with --extra-body"
        for name, task in result.tasks.items()
        if task.cut_off > task.answered / 2
    )
    for name, task in result.tasks.items():
        if zeros := task.contest_zeros:
            rows = ", ".join(map(str, zeros[:_ROWS_NAMED])) + ", ..." * (len(zeros) > _ROWS_NAMED)
            strict = (task.score or 0) - 100 * len(zeros) / task.answered
            warning = (
                f"the contest's scorer keeps case and takes no number out of text, so it would "
                f"give 0 to row(s) {rows} of {name}, and {max(strict, 0):.2f} to the task"
            )
            page.warnings([warning])
