"""The record of clean stops: a line for each proxy, with how much each file then held.

A mirror that deletes nothing keeps the file of a proxy that has stopped, and this shows that it was
not killed. A copy that has the line must also have all that the line counts. Each start has a line
too, so that a kill still shows when the proxy's file has been deleted.
"""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from everytoken.store.books import STOPPED, mark_of
from everytoken.store.folder import made_at
from everytoken.store.receipts import file_of, read_receipt, receipts_in

BEGAN = "began:"  # before the name of a proxy's file
CLEARED = "cleared:"  # the same, once the ledger knows that it did not stop cleanly

_WRITTEN = re.compile(r"([0-9a-f]+):(\d{1,18}):(\d+\.\d+):(\d+\.\d+)")


class Written(NamedTuple):
    mark: str
    traces: int
    first_at: float  # arrivals
    last_at: float


def written_in(folder: Path, since_s: float) -> Iterator[Written]:
    """Of the files that were begun since."""
    for path in receipts_in(folder):
        if (made_at(file := file_of(path)) or 0) >= since_s and (receipt := read_receipt(path)):
            yield Written(mark_of(file.name), receipt.written, receipt.first_at, receipt.last_at)


def line_of(proxy: str, written: Iterable[Written]) -> str:
    return " ".join([proxy, *(":".join(map(str, each)) for each in written)]) + "\n"


def _words(folder: Path) -> list[str]:
    try:
        return (folder / STOPPED).read_text(errors="replace").split()
    except OSError:
        return []


def stopped_in(folder: Path) -> list[str]:
    """The names of the proxies' files."""
    return [word for word in _words(folder) if ":" not in word]


def unended_in(folder: Path) -> set[str]:
    """The names of the proxies' files that should still be there."""
    words = _words(folder)
    began = {word.removeprefix(BEGAN) for word in words if word.startswith(BEGAN)}
    return began - {word.removeprefix(CLEARED) for word in words}


def note(folder: Path, event: str, proxy: str) -> None:
    """A record that was lost is not made anew, which would hide that."""
    with open(os.open(folder / STOPPED, os.O_WRONLY | os.O_APPEND), "a") as record:
        record.write(f"{event}{proxy}\n")


def vanished_from(folder: Path) -> set[str]:
    """The proxies that left neither a stop nor their file. One may stop while this looks."""
    gone = {name for name in unended_in(folder) if not (folder / name).exists()}
    return gone and gone & unended_in(folder)


def written_by_stops(folder: Path) -> list[Written]:
    found = filter(None, map(_WRITTEN.fullmatch, _words(folder)))
    return [Written(each[1], int(each[2]), float(each[3]), float(each[4])) for each in found]
