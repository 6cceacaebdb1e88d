"""Takes a tenant out of a capture file, by writing zeros over it. That needs no room."""

import os
from collections.abc import Iterator
from pathlib import Path

from everytoken.errors import UserError
from everytoken.store.captures.file import CaptureFile, Frame, opened_capture
from everytoken.store.captures.format import FOLDER, FRAME
from everytoken.store.folder import made_at
from everytoken.store.purge.lines import DAMAGED
from everytoken.store.purge.packed import NOT_ONLY_CAPTURES
from everytoken.store.purge.search import Search, enter_damaged


def _doomed(file: CaptureFile, search: Search) -> Iterator[tuple[Frame, float]]:
    """Theirs, and whatever is too damaged to name its tenant: no reader could use that."""
    for frame, entry in file.entries():
        if entry is None and not file.is_erased(frame):
            if not made_at(file.path):  # it may be anyone's traces, which readers do use
                raise UserError(NOT_ONLY_CAPTURES)
            yield frame, DAMAGED
        elif entry and search.is_theirs(entry.tenant):
            yield frame, entry.started_at


def theirs(path: Path, search: Search, *, is_growing: bool = False) -> list[float]:
    """Their arrivals."""
    with opened_capture(path) as file:
        doomed = list(_doomed(file, search)) if file else []
    if is_growing and doomed and not doomed[-1][0].is_whole:
        doomed.pop()
    return [at for _, at in doomed]


def _blank(frame: Frame) -> bytes:
    size = frame.end - frame.erased_from
    if frame.is_whole or size <= FRAME.size:
        return bytes(size)
    return FRAME.pack(0, size - FRAME.size, 0) + bytes(size - FRAME.size)  # an erased frame


def erase(path: Path, search: Search) -> int:
    """Give their number. Hold its folder's lock."""
    if not theirs(path, search):
        return 0
    with opened_capture(path, os.O_RDWR) as file:
        if not file:
            return 0
        doomed = list(_doomed(file, search))
        if (damaged := sum(at == DAMAGED for _, at in doomed)) and path.parent.name == FOLDER:
            enter_damaged(path.parents[1], "captures", damaged, path=path)
        for frame, _ in reversed(doomed):  # bases last, so that the rest can still be read
            os.pwrite(file.descriptor, _blank(frame), frame.erased_from)
        os.fsync(file.descriptor)
    known = [at for _, at in doomed if at != DAMAGED]
    if known and path.parent.name == FOLDER:
        search.enter_erased(path.parents[1], "captures", known)
    return len(known)
