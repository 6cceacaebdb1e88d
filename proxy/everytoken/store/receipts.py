"""A hidden file beside each of a proxy's trace files, which says how much was written to it.

So a file that somebody has cut, emptied, moved or deleted is missed. A receipt is raised after its
file grows and lowered before it shrinks, so no kill leaves one that claims too much.
"""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

import msgspec

from everytoken.errors import UserError
from everytoken.files import read_lines
from everytoken.store.folder import RECEIPT, TRACES, first_name
from everytoken.store.schema import Head, decode_head, read_records

_BYTES = 160  # it is overwritten in place, which needs no room on the disk
_find_arrival = re.compile(rb'"started_at":([^,]+)').search


class Receipt(msgspec.Struct):
    """It names no tenant."""

    traces: int = 0
    size: int = 0  # in bytes. A file of another size is counted
    first_at: float = 1e18  # arrivals
    last_at: float = 0.0
    book: str = ""  # the mark of the ledger's newest book when the file was begun,
    additions: int = 0  # and how often that had been added to

    def add(self, lines: Iterable[bytes | bytearray]) -> None:
        for line in lines:
            self.traces, self.size = self.traces + 1, self.size + len(line)
            if found := _find_arrival(line):
                self.first_at = min(self.first_at, at := float(found[1]))
                self.last_at = max(self.last_at, at)


def receipt_of(file: Path) -> Path:
    return file.with_name(f".{first_name(file.name).removesuffix(TRACES)}{RECEIPT}")


def file_of(receipt: Path) -> Path:
    return receipt.with_name(receipt.stem[1:] + TRACES)


def receipts_in(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(folder.glob(f".everytoken-*{RECEIPT}"))


def read_receipt(path: Path) -> Receipt | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Receipt)
    except (OSError, msgspec.DecodeError, ValueError):
        return None


def write_receipt(path: Path, receipt: Receipt) -> None:
    """Traces come first, so a failure is passed over."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            os.pwrite(descriptor, msgspec.json.encode(receipt).ljust(_BYTES), 0)
        finally:
            os.close(descriptor)


def arrivals_in(files: Iterable[Path]) -> list[float]:
    """Of each trace that can be read, once."""
    seen: set[tuple[str, float]] = set()
    for file in files:
        with contextlib.suppress(OSError, UserError):  # which reading the traces will tell
            records: Iterable[tuple[int, Head]] = read_records(
                file, decode=decode_head, warnings=[]
            )
            seen.update((record.id, record.started_at) for _, record in records)
    return [at for _, at in seen]


def unreadable_in(file: Path) -> int:
    """How many of its traces are damaged. Those of a file of another size count as missing."""
    with contextlib.suppress(OSError, UserError):
        if not (receipt := read_receipt(receipt_of(file))):
            lines = {hash(line) for _, line in read_lines(file, checked=False)}
            return max(0, len(lines) - len(arrivals_in([file])))
        if receipt.size == file.stat().st_size:
            return max(0, receipt.traces - len(arrivals_in([file])))
    return 0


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
            count = sum(receipt.first_at <= at <= receipt.last_at for at in arrivals)
            if count:
                lower(path, count)
            known += count
    return known


def settle(path: Path, file: Path) -> None:
    """After its file was rewritten or deleted."""
    if not (receipt := read_receipt(path)):
        return
    if not receipt.traces:
        path.unlink(missing_ok=True)
    elif len(arrivals_in([file])) >= receipt.traces:
        write_receipt(path, msgspec.structs.replace(receipt, size=file.stat().st_size))
