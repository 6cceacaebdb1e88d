"""Sends a recording to an engine, and writes what happens as traces."""

from collections.abc import Sequence
from pathlib import Path

from everytoken.drive.replay.captured import Captured
from everytoken.drive.replay.options import Options
from everytoken.drive.replay.recording import Recording
from everytoken.drive.replay.trace_file import TraceFile
from everytoken.errors import UserError
from everytoken.store.captures.format import SUFFIX


def open_recording(runs: Sequence[Path], options: Options) -> Recording:
    """The caller closes it."""
    files = [run for run in runs if run.is_file() and run.suffix != SUFFIX]
    if files and len(runs) > 1:
        raise UserError(f"{files[0]} is no recording's folder. A Mooncake trace is replayed alone")
    return TraceFile(files[0], options) if files else Captured(runs, options)


def check_recording(run: Path, *, concurrency: int | None = None) -> None:
    """Raise UserError if it cannot be replayed."""
    open_recording([run], Options(concurrency=concurrency)).close()
