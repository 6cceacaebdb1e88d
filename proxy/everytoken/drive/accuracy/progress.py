"""Shows a measurement's progress: bars on a terminal, and a line now and then in a log."""

import time
from collections import Counter
from pathlib import Path
from types import TracebackType

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeRemainingColumn,
)

from everytoken.drive.accuracy.measure import Watcher
from everytoken.errors import printable

_LINE_EVERY_S = 10


class ProgressDisplay(Watcher):
    def __init__(self, out: Path) -> None:
        self._out = out
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._bars = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[failed]}", style="red"),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._ids: dict[str, TaskID] = {}
        self._failed: Counter[str] = Counter()
        self._said_at = 0.0

    def __enter__(self) -> "ProgressDisplay":
        self._bars.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None
    ) -> None:
        if self._console.is_terminal:
            self._bars.stop()
        if kind is KeyboardInterrupt:
            self._console.print("Interrupted. The same command goes on from here.")

    def planned(self, name: str, total: int, reused: int) -> None:
        self._ids[name] = self._bars.add_task(name, total=total, completed=reused, failed="")
        if reused:
            self._console.print(
                f"{name}: {reused} of {total} answers are taken from {printable(str(self._out))}; "
                "a changed engine needs another --out"
            )

    def ended(self, name: str, error: str | None) -> None:
        self._failed[name] += error is not None
        failed = f"{self._failed[name]} failed" if self._failed[name] else ""
        self._bars.update(self._ids[name], advance=1, failed=failed)
        bar = self._bars.tasks[self._ids[name]]
        due = bar.finished or time.monotonic() - self._said_at > _LINE_EVERY_S
        if due and not self._console.is_terminal:
            self._said_at = time.monotonic()
            self._console.print(
                f"{name}: {bar.completed:.0f} of {bar.total}, {failed}".rstrip(", ")
            )
