"""Shows a replay's progress on stderr: a bar on a terminal, and a line now and then in a log."""

import contextlib
import threading
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from everytoken.drive.replay.summary import Tally

_BAR_EVERY_S, _LINE_EVERY_S = 0.5, 10.0


@contextlib.contextmanager
def show_progress(tally: Tally, *, total: int, load: str) -> Iterator[None]:
    """From a thread, so that a terminal that has stopped reading delays no request."""
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = (BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}"))
    name = "replay" if load == "recorded" else load.replace("=", " ")
    stopped = threading.Event()

    def state() -> str:
        failed = f", {tally.failed:,} failed" if tally.failed else ""
        return f"{name}: {tally.done:,} of {total:,}, {tally.open:,} open{failed}"

    def draw() -> None:
        with Progress(*columns, console=console, transient=True, auto_refresh=False) as bars:
            bar = bars.add_task(state(), total=total)
            while not stopped.wait(_BAR_EVERY_S):
                bars.update(bar, completed=tally.done, description=state(), refresh=True)

    def log() -> None:
        console.print(state())
        while not stopped.wait(_LINE_EVERY_S):
            console.print(state())

    thread = threading.Thread(target=draw if console.is_terminal else log, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join(_LINE_EVERY_S)
