"""A hidden file beside each of a proxy's trace files, which says how much was written to it.

So a file that somebody has cut, emptied, moved or deleted is missed. A receipt is raised after its
file grows and lowered before it shrinks, so no kill leaves one that claims too much. Each names the
one before it, which only the cap deletes, so a file cannot go or be outdated along with its own.
"""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

import msgspec

from everytoken.files import UnreadableError
from everytoken.store.folder import RECEIPT, TRACES, first_name
from everytoken.store.seal import is_broken, read_object, sealed

_BYTES = 320  # it is overwritten in place, which needs no room on the disk
_find_arrival = re.compile(rb'"started_at":([^,]+)').search


class Receipt(msgspec.Struct):
    """It names no tenant."""

    traces: int = 0
    size: int = 0  # in bytes. A file of another size is counted
    first_at: float = 1e18  # arrivals
    last_at: float = 0.0
    book: str = ""  # the mark of the ledger's newest book when the file was begun,
    additions: int = 0  # and how often that had been added to
    previous: str = ""  # the mark of the folder's newest file then,
    previous_last_at: float = 0.0  # and its latest arrival so far
    is_sealed: bool = False  # as was each line, so one without a seal has been changed
    written: int = 0  # traces, which no purge lowers, so an earlier copy shows

    def spans(self, arrival: float) -> bool:
        return self.first_at <= arrival <= self.last_at

    def covers(self, arrival: float) -> bool:
        """A line from another file must not make up for one that this file has lost."""
        return self.traces > 0 and self.first_at <= arrival <= self.last_at  # hot, so inlined

    def add(self, lines: Iterable[bytes | bytearray]) -> None:
        for line in lines:
            self.traces, self.size = self.traces + 1, self.size + len(line)
            self.written += 1
            if found := _find_arrival(line):
                self.first_at = min(self.first_at, at := float(found[1]))
                self.last_at = max(self.last_at, at)


def receipt_of(file: Path) -> Path:
    return file.with_name(f".{first_name(file.name).removesuffix(TRACES)}{RECEIPT}")


def file_of(receipt: Path) -> Path:
    return receipt.with_name(receipt.stem[1:] + TRACES)


def receipts_in(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(folder.glob(f".everytoken-*{RECEIPT}"), key=str)


def read_receipt(path: Path) -> Receipt | None:
    """None if it is gone or damaged."""
    try:
        receipt = msgspec.json.decode(text := read_object(path), type=Receipt)
    except (OSError, UnreadableError, msgspec.DecodeError, ValueError):
        return None
    return None if is_broken(text, must_be_sealed=receipt.is_sealed) else receipt


def is_damaged(path: Path) -> bool:
    """It is read twice, since a proxy may be writing it."""
    try:
        return not read_receipt(path) and bool(path.read_bytes()) and not read_receipt(path)
    except OSError:
        return False


def write_receipt(path: Path, receipt: Receipt) -> None:
    """Traces come first, so a failure is passed over."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            size = max(_BYTES, os.fstat(descriptor).st_size)  # an editor may have made it longer
            os.pwrite(descriptor, sealed(msgspec.json.encode(receipt)).ljust(size), 0)
        finally:
            os.close(descriptor)


def has_seals(file: Path) -> bool:
    return bool((receipt := read_receipt(receipt_of(file))) and receipt.is_sealed)


def lower(path: Path, count: int) -> None:
    """Before so many traces are taken out of its file."""
    if receipt := read_receipt(path):
        receipt.traces = max(0, receipt.traces - count)
        write_receipt(path, receipt)


def lower_by_times(paths: Iterable[Path], arrivals: list[float]) -> int:
    """The same for a renamed file, which is known by its times. Give how many were known."""
    known = 0
    for path in paths:
        if receipt := read_receipt(path):
            count = sum(map(receipt.covers, arrivals))
            if count:
                lower(path, count)
            known += count
    return known


def settle(path: Path, file: Path, *, traces: int) -> None:
    """After its file was deleted, or rewritten with so many traces that can be read."""
    if (receipt := read_receipt(path)) and traces >= receipt.traces > 0:
        write_receipt(path, msgspec.structs.replace(receipt, size=file.stat().st_size))
