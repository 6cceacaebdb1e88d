"""Reads the frames of a run's `.steps` files."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec

from everytoken.errors import UserError
from everytoken.selection import EVERYTHING, Selection
from everytoken.store.discovery import edge_lines
from everytoken.store.schema import Records
from everytoken.store.seal import is_broken
from everytoken.store.steps import Frame, decode_frame

# A frame is fetched after its steps, and ranks take turns, so one may reach past its neighbours.
DISORDER_S = 600.0

Decode = Callable[[bytes], Frame]


def span_of(frame: Frame) -> tuple[float, float]:
    """From its first step to its last, in Unix time."""
    start, end = (frame.steps[0].start, frame.steps[-1].end) if frame.steps else [frame.now] * 2
    return start + frame.offset_s, end + frame.offset_s


def _frames_in(
    path: Path, period: Selection, decode: Decode, warnings: list[str]
) -> Iterator[Frame]:
    with contextlib.suppress(OSError, ValueError, msgspec.DecodeError, RecursionError):
        first, last = (decode(line) for line in edge_lines(path) if not is_broken(line))
        since_s, until_s = span_of(first)[0] - DISORDER_S, span_of(last)[1] + DISORDER_S
        if until_s < period.since_s or since_s > period.until_s:
            yield from (first, last)
            return
    try:
        yield from (frame for _, frame in Records(path, decode, warnings=warnings))
    except FileNotFoundError:
        warnings.append(f"{path} was deleted while the run was read, and is left out")
    except UserError as error:
        warnings.append(f"some of the engine's steps are left out: {error}")


def read_frames(
    files: Iterable[Path],
    period: Selection = EVERYTHING,
    *,
    warnings: list[str],
    decode: Decode = decode_frame,
) -> Iterator[tuple[Path, Frame]]:
    """Oldest first, and no copy. Of a file outside the period, only its first and its last."""
    cursors: dict[tuple[str | None, str], int] = {}
    lost = 0
    for path in sorted(files, key=lambda path: path.name):
        for frame in _frames_in(path, period, decode, warnings):
            if frame.next > cursors.get(run := (frame.instance, frame.run), 0):
                cursors[run] = frame.next
                if frame.lost and period.since_s <= span_of(frame)[0] < period.until_s:
                    lost += frame.lost
                yield path, frame
    if lost:
        warnings.append(
            f"the engine dropped {lost:,} of its events before the proxy had them, so it was "
            "busier than it reads"
        )
