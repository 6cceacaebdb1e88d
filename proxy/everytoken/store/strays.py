"""Decides which lines are billed, of files that no receipt vouches for as they stand.

A copy of a request is known by its id and arrival, but not once those are edited, or once the cap
has deleted the original. Its file's name proves nothing. So in a run that has checksums, a line
counts only if a proxy wrote it as it is, and the ledger cannot have it already.
"""

import contextlib
from collections.abc import Callable, Container
from pathlib import Path

from everytoken.errors import UserError
from everytoken.files import read_lines
from everytoken.meter.record import Record
from everytoken.store import books
from everytoken.store.folder import made_at
from everytoken.store.ledger import Ledger
from everytoken.store.receipts import read_receipt, receipt_of, receipts_in
from everytoken.store.seal import is_from_before_seals, is_sealed, was_sealed


def is_an_old_proxys(file: Path) -> bool:
    """Whether it is named and begins as by a release that kept no receipts."""
    with contextlib.suppress(UserError):
        for _, line in read_lines(file) if made_at(file) else ():
            return is_from_before_seals(line)
    return False


def is_a_proxys(file: Path, receipts: Container[str]) -> bool:
    """Whether its name can be believed, in a run with receipts of these names."""
    if not made_at(file):
        return False
    receipt = receipt_of(file)
    if not receipts or receipt.name in receipts or receipt.exists() or is_an_old_proxys(file):
        return True
    # A folder that was copied without its hidden files.
    return (file.parent / books.FOLDER).is_dir() and not receipts_in(file.parent)


def is_rewritten(line: bytes) -> bool:
    """By a tool, which may have changed anything."""
    return not (is_sealed(line) or is_from_before_seals(line))


class Stray:
    """A file whose lines are judged one by one. Read them with its `decode`."""

    def __init__(
        self, file: Path, decode: Callable[[bytes], Record], ledger: Ledger, *, has_seals: bool
    ) -> None:
        self._file, self._decode, self._ledger, self._has_seals = file, decode, ledger, has_seals
        self._own = read_receipt(receipt_of(file))
        self._receipts = ledger.receipts.get(receipt_of(file).name, [])
        # The ledger takes the lines of such a file off its totals.
        self._is_totalled = bool(made_at(file)) and books.mark_of(file.name) in ledger.deleted
        is_named = not (self._own or self._receipts) and is_a_proxys(file, ledger.receipts)
        self._is_known = self._is_totalled or is_named
        self._is_receipted = self._is_totalled or bool(self._receipts) or receipt_of(file).exists()
        self._lacks_a_receipt = False
        self._line = b""
        self._left_out = self._counted = 0

    def decode(self, line: bytes) -> Record:
        self._line = line
        return self._decode(line)

    def admits(self, record: Record) -> bool:
        """The record that was decoded last, which no other file has had."""
        if not self._is_doubtful(record):
            if not (self._is_receipted or self._lacks_a_receipt) and was_sealed(self._line):
                renamed = self._ledger.orphans
                self._lacks_a_receipt = not any(each.covers(record.started_at) for each in renamed)
            return True
        if self._has_seals and not (self._is_totalled or is_from_before_seals(self._line)):
            self._left_out += 1
            return False
        self._counted += 1
        return True

    @property
    def lacks_a_receipt(self) -> bool:
        """For a line that it admitted. A running proxy may have written one since."""
        return self._lacks_a_receipt and not receipt_of(self._file).exists()

    def _is_doubtful(self, record: Record) -> bool:
        if self._own and self._own.spans(record.started_at):  # so its seal has been checked
            return False
        if self._has_seals and is_rewritten(self._line):
            return True
        if self._is_known or any(each.spans(record.started_at) for each in self._receipts):
            return False
        return bool(self._ledger.totals) and self._ledger.may_hold(record)

    def warnings(self) -> list[str]:
        fates = {
            "which are left out: delete it, or read it alone": self._left_out,
            "so usage may be too high": self._counted,
        }
        return [
            f"{self._file} may be a copy of edited or deleted traces: nothing vouches for "
            f"{count:,} of its requests, {fate}"
            for fate, count in fates.items()
            if count
        ]


def is_vouched_for(file: Path) -> bool:
    """As it stands, so that its lines need no judging."""
    with contextlib.suppress(OSError):
        if receipt := read_receipt(receipt_of(file)):
            return receipt.size == file.stat().st_size
    return is_an_old_proxys(file)
