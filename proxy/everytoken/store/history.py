"""Tells from when a folder is known to have all its traces, if an early release wrote to it.

The cap of releases 0.1 and 0.2.0 deleted the oldest files and kept no record. So what is left says
only that nothing later is gone. That time goes to the ledger before the files that show it do.
"""

import contextlib
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import msgspec

from everytoken.errors import UserError
from everytoken.files import read_lines
from everytoken.store.books import END_OF_TIME, HISTORY, Loss, readable_books
from everytoken.store.discovery import edge_lines
from everytoken.store.folder import TRACES, first_name, made_at, suffix_of
from everytoken.store.receipts import receipt_of
from everytoken.store.schema import decode_head, end_of
from everytoken.store.seal import is_from_before_seals

_FIRST_LINES = 3  # the first may be damaged


def _starts(files: Iterable[Path]) -> Iterator[tuple[float, str, Path]]:
    """When the first trace of each early file ended, and its proxy. A replay had no cap."""
    for file in (file for file in files if not receipt_of(file).exists()):
        with contextlib.suppress(UserError, msgspec.DecodeError, ValueError, RecursionError):
            for _, line in islice(read_lines(file), _FIRST_LINES):
                if is_from_before_seals(line) and 0 < (at := end_of(line)) < END_OF_TIME:
                    if (head := decode_head(line)).replay_of is None:
                        yield at, head.instance or "", file
                    break


def _known_from(starts: list[tuple[float, str, Path]]) -> float:
    """The cap spared an open file, so a proxy that ran beside the first may have lost more."""
    _, first_proxy, _ = min(starts)
    until, _, last_file = max(start for start in starts if start[1] == first_proxy)
    with contextlib.suppress(OSError):
        until = max(until, end_of(edge_lines(last_file)[1]))
    began = {proxy: at for at, proxy, _ in sorted(starts, reverse=True)}
    return max(at for at in began.values() if at <= until)


def unrecorded_in(folder: Path, files: Iterable[Path], *, since_s: float = 0) -> list[Loss]:
    """The time that may lack traces, by the folder's trace files, unless its ledger has that."""
    starts = list(_starts(files))
    # A file that was renamed to keep it may be older than those that the cap took.
    starts = [start for start in starts if made_at(start[2])] or starts
    if not starts or (known_from := _known_from(starts)) < since_s:
        return []
    if any(
        loss.kind == HISTORY for book in readable_books(folder).values() for loss in book.losses
    ):
        return []
    return [Loss(HISTORY, "unrecorded", 1, 0, known_from)]


def before_taking_from(files: list[Path]) -> list[Loss]:
    """What the ledger must have before traces are taken out of these files of one folder."""
    if not any(_starts(filter(made_at, files))):
        return []
    folder = files[0].parent
    own = (path for path in folder.iterdir() if suffix_of(first_name(path.name)) == TRACES)
    return unrecorded_in(folder, own)
