"""Writes a run's ledger: the usage of traces that are gone, and a count of all else that is.

The ledger is a folder of books. Only the newest is added to, and always by replacing it whole. A
trace file's usage is entered, with a mark of its name, before the file is deleted. While a marked
file is still there, as after a crash or in a mirror, readers take its usage off again. So at no
moment is a request counted twice, or not at all.
"""

import contextlib
import gzip
import hashlib
import os
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from everytoken.files import UnreadableError, read_own_lines, replacing
from everytoken.meter.observer import Purge
from everytoken.meter.record import Record
from everytoken.selection import spelt
from everytoken.store.captures.format import FOLDER as CAPTURE_FOLDER
from everytoken.store.folder import (
    CAPTURES,
    TRACES,
    first_name,
    locked,
    made_at,
    make_private,
    new_name,
    suffix_of,
)
from everytoken.store.receipts import read_receipt, receipt_of, receipts_in
from everytoken.store.seal import is_broken, read_object, sealed
from everytoken.store.usage import HOUR_S, Total, Totals

FOLDER = "ledger"  # inside the folder of traces
SUFFIX = ".json"
NEWEST = ".everytoken-ledger"  # beside the folder, so that it outlives it: the newest book's name
STOPPED = ".everytoken-stopped"  # made before any receipt, book or capture: see `stops`
KILLED = "killed"  # a loss with this cause counts proxies, since nobody knows what they held
UNWRITTEN = "unwritten"  # so does this: they could write neither traces nor the ledger
REMOVED = "removed"  # and one with this counts files, which went from under a running proxy
UNVOUCHED = "unvouched"  # and so does this: they may have been copies, or lacked traces
CLOCK = "clock"  # a kind of loss: traces are dated by a clock that has been set since
HISTORY = "history"  # and another: an early release's cap may have deleted traces until then
ENDS = "ends"  # and another: hidden files were lost, which may have told of losses until then
END_OF_TIME = 2e11  # a name has four digits for the year

_FORMAT = 2
_FULL_ENTRIES = 5000  # a book is written anew for each addition
_MOST_WAITING = 100_000  # totals in memory, past which they name no tenant


class Loss(msgspec.Struct):
    """Things that are gone, or were never written. It names no tenant."""

    kind: str  # traces, captures, steps, clock, history or ends
    cause: str  # cap, age, dropped, damaged, missing, purge, or one of those above
    count: int
    first_at: float
    last_at: float
    lots: set[str] = set()  # of the tenants that a purge erased. Empty if it may be anyone's
    files: dict[str, int] = {}  # those removed, with their sizes. A reader may find them elsewhere

    def touches(self, since_s: float, until_s: float) -> bool:
        return self.last_at >= since_s and self.first_at < until_s

    def may_be_of(self, tenant: str) -> bool:
        return not self.lots or _hash_bits(tenant).startswith(tuple(self.lots))


def _hash_bits(tenant: str) -> str:
    first, second = hashlib.sha256(tenant.encode(errors="replace")).digest()[:2]
    return f"{first:08b}{second:08b}"


def lot_of(tenant: str | None, bits: int) -> str:
    """The start of its name's hash, which countless names share."""
    return _hash_bits(spelt(tenant))[:bits]


def bits_to_tell(tenants: Iterable[str], *, others: Iterable[str | None]) -> int:
    """The fewest, from 8 to 16, with which the tenants' lots hold none of the others.

    More would clear more of the tenants that are yet to come, and also confirm a guessed name.
    """
    theirs, rest = ({lot_of(name, 16) for name in names} for names in (tenants, others))
    for bits in range(8, 16):
        if {lot[:bits] for lot in theirs}.isdisjoint(lot[:bits] for lot in rest):
            return bits
    return 16


def loss_of_file(path: Path, kind: str, cause: str, count: int) -> Loss:
    """Copying changes a file's own times, so its receipt knows better."""
    if (receipt := read_receipt(receipt_of(path))) and receipt.last_at:
        return Loss(kind, cause, count, receipt.first_at, receipt.last_at)
    return Loss(kind, cause, count, made_at(path) or 0, path.stat().st_mtime)


def erased(total: Total, lot_bits: int) -> Loss:
    lots = {lot_of(total.tenant, lot_bits)}
    return Loss("traces", "purge", total.traces, total.first_at, total.last_at, lots)


def removed(kind: str, name: str, size: int = 0) -> Loss:
    """A file has gone, and with it what may be of any time until now."""
    return Loss(kind, REMOVED, 1, 0, time.time(), files={name: size})


def unvouched(path: Path, arrivals: list[float]) -> Loss:
    return Loss("traces", UNVOUCHED, 1, min(arrivals), max(arrivals), files={path.name: 0})


def merged(losses: Iterable[Loss]) -> list[Loss]:
    """One for each kind and cause."""
    sums: dict[tuple[str, str], Loss] = {}
    for loss in losses:
        known = sums.setdefault((loss.kind, loss.cause), msgspec.structs.replace(loss, count=0))
        known.count += loss.count
        known.lots = known.lots | loss.lots if known.lots and loss.lots else set()
        known.files = known.files | loss.files
        known.first_at = min(known.first_at, loss.first_at)
        known.last_at = max(known.last_at, loss.last_at)
    return [loss for loss in sums.values() if loss.count]


class Book(msgspec.Struct, kw_only=True):
    """It holds nothing that is later than the hour in its name."""

    ledger: int = 1  # the format. From 2, it is sealed
    revision: int = 0  # of two copies, the higher is the later
    additions: int = 0  # later receipts and the next book repeat it, so an earlier copy shows
    previous: str | None = None  # the name of the book before it
    previous_additions: int = 0
    totals: list[Total] = []
    losses: list[Loss] = []
    deleted: list[str] = []  # the marks of files whose every trace is in the totals
    carried: int = 0  # how many of those, at the start, are repeated from the book before
    purging: dict[str, list[str]] = {}  # the marks of files in which only these tenants' are
    purged_bytes: dict[str, int] = {}  # the size at which such a file has none of theirs left


def mark_of(name: str) -> str:
    return hashlib.sha256(os.fsencode(first_name(name))).hexdigest()[:14]


def read_book(path: Path) -> Book:
    """Raises ValueError if it is damaged."""
    try:
        book = msgspec.json.decode(text := read_object(path), type=Book)
    except (UnreadableError, msgspec.DecodeError) as error:
        raise ValueError(str(error)) from None
    if is_broken(text, must_be_sealed=book.ledger > 1):
        raise ValueError("it has changed since it was written")
    if book.ledger > _FORMAT:
        raise ValueError("its format is unknown to this version; upgrade everytoken")
    return book


def write_book(path: Path, book: Book) -> None:
    book.ledger, book.revision = _FORMAT, book.revision + 1
    text = sealed(msgspec.json.encode(book))
    with replacing(path, like=path.parent) as file:
        file.write(gzip.compress(text) if path.suffix == ".gz" else text)


def books_of(run: Path) -> list[Path]:
    """Oldest first."""
    return sorted(path for path in (run / FOLDER).glob("*") if suffix_of(path.name) == SUFFIX)


def newest_name(run: Path) -> str | None:
    """Even if that book has been deleted."""
    names = [path.name for path in books_of(run)[-1:]]
    with contextlib.suppress(OSError, UnreadableError):
        names += (os.fsdecode(line).strip() for line in read_own_lines(run / NEWEST))
    return max(filter(suffix_of, names), default=None)


def reaches(book: Path, since_s: float) -> bool:
    """Whether it may tell of anything so late."""
    return ((made_at(book) or 0) // HOUR_S + 1) * HOUR_S > since_s


def readable_books(run: Path, *, since_s: float = 0) -> dict[Path, Book]:
    books = {}
    for path in (path for path in books_of(run) if reaches(path, since_s)):
        with contextlib.suppress(ValueError):
            books[path] = read_book(path)
    return books


@dataclass
class Entries:
    """What is to be added to a ledger, in one step."""

    losses: list[Loss] = field(default_factory=list)
    totals: Totals = field(default_factory=Totals)
    deleted: list[str] = field(default_factory=list)
    purging: dict[str, list[str]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.totals.rows or self.losses or self.deleted or self.purging)

    def lose(self, *losses: Loss) -> None:
        self.losses = merged([*self.losses, *losses])


def newest(run: Path) -> tuple[Path | None, Book]:
    """A damaged book is left as it is, for readers to name."""
    for path in books_of(run)[-1:]:
        with contextlib.suppress(ValueError):
            return path, read_book(path)
    return None, Book()


def _additions_told(run: Path, name: str | None) -> int:
    """To that book, by the newest receipt."""
    receipts = filter(None, map(read_receipt, receipts_in(run)[-1:]))
    return sum(each.additions for each in receipts if each.book == mark_of(name or ""))


def _hand_over(path: Path) -> None:
    """To its folder's owner: root's purge must not lock the proxy out."""
    with contextlib.suppress(PermissionError):
        os.chown(path, path.parent.stat().st_uid, path.parent.stat().st_gid)


def traceless_captures(run: Path) -> list[Path]:
    """Its capture files, oldest first, if it has no trace file. Those of 0.2.0 had no stops."""
    captures = sorted((run / CAPTURE_FOLDER).glob(f"everytoken-*{CAPTURES}"))
    return [] if captures and any(run.glob(f"*{TRACES}*")) else captures


def has_lost_stops(run: Path) -> bool:
    """It looks twice, since another proxy may be starting there."""
    is_there = (run / STOPPED).exists
    has_data = (read(run) for read in (receipts_in, books_of, traceless_captures))
    return not is_there() and any(has_data) and not is_there()


def lost_ends() -> Entries:
    return Entries([Loss(ENDS, "lost", 1, 0, time.time())])


def _make_stops(run: Path) -> None:
    with contextlib.suppress(FileExistsError):
        (run / STOPPED).touch(0o600, exist_ok=False)
        _hand_over(run / STOPPED)


def keep_stops(run: Path) -> None:
    """Make the record of stops, once the ledger knows if an earlier one was lost."""
    if has_lost_stops(run):
        enter(run, lost_ends())
    make_private(run)
    _make_stops(run)


def enter(run: Path, entries: Entries) -> None:
    """On an OSError, none of them is entered."""
    if not entries:
        return
    folder = run / FOLDER
    if not folder.is_dir():
        make_private(folder)
        _hand_over(folder)
    if not has_lost_stops(run):  # one that was lost stays so, for readers to see
        _make_stops(run)
    with locked(folder):
        for draft in folder.glob(".everytoken-*"):  # of a writer that was killed
            draft.unlink()
        path, book = newest(run)
        previous = newest_name(run)
        begun_at = made_at(Path(previous or "")) or 0
        times = [total.last_at for total in entries.totals.rows.values()]
        latest_at = max([time.time(), *times, *(loss.last_at for loss in entries.losses)])
        is_full = len(book.totals) + len(book.deleted) >= _FULL_ENTRIES
        additions = book.additions if path and path.name == previous else -1
        told = _additions_told(run, previous)
        # A book that is gone or outdated is not added to, which would hide that.
        if not path or additions < told or is_full or latest_at // HOUR_S > begun_at // HOUR_S:
            path = folder / new_name(SUFFIX, at=min(max(latest_at, begun_at + 0.001), END_OF_TIME))
            there = set(map(mark_of, os.listdir(run)))
            book = Book(  # so that the newest book always has the marks that still matter
                previous=previous,
                previous_additions=max(additions, told),
                deleted=[mark for mark in book.deleted if mark in there],
                purging={mark: names for mark, names in book.purging.items() if mark in there},
                purged_bytes={m: size for m, size in book.purged_bytes.items() if m in there},
            )
            book.carried = len(book.deleted)
        totals = Totals()
        for total in (*book.totals, *entries.totals.rows.values()):
            totals.merge(total)
        book.totals = list(totals.rows.values())
        book.losses = merged([*book.losses, *entries.losses])
        book.deleted += entries.deleted
        book.additions += 1
        for mark, names in entries.purging.items():
            book.purging[mark] = sorted({*book.purging.get(mark, ()), *names})
            book.purged_bytes.pop(mark, None)
        write_book(path, book)
        if path.name != previous:
            with contextlib.suppress(OSError), replacing(run / NEWEST, like=run) as file:
                file.write(path.name.encode())


class Backlog:
    """What a proxy has yet to enter, which waits while the disk is full. Any thread may add."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self._lock = threading.Lock()
        self._entries = Entries()

    def __bool__(self) -> bool:
        return bool(self._entries)

    def add(self, record: Record, *, cause: str, purge: Purge | None = None) -> None:
        """A request that leaves no trace."""
        with self._lock:
            if purge and not purge.keeps_usage:
                at, lot = record.started_at, lot_of(record.tenant, purge.lot_bits)
                return self._entries.lose(Loss("traces", cause, 1, at, at, {lot}))
            if len(self._entries.totals.rows) >= _MOST_WAITING:
                record = msgspec.structs.replace(record, tenant=None)
            self._entries.totals.add(record, cause=cause)

    def lose(self, *losses: Loss) -> None:
        with self._lock:
            self._entries.lose(*losses)

    def drop(self, kind: str, count: int, *, at: float) -> None:
        self.lose(Loss(kind, "dropped", count, at, at))

    def forget(self, purge: Purge) -> None:
        with self._lock:
            rows = self._entries.totals.rows
            for key in [key for key, total in rows.items() if purge.is_theirs(total.tenant)]:
                self._entries.lose(erased(rows.pop(key), purge.lot_bits))

    def enter(self) -> None:
        """On an OSError, all of it goes on waiting."""
        with self._lock:
            entries, self._entries = self._entries, Entries()
        try:
            enter(self._run, entries)
        except OSError:
            with self._lock:
                for total in self._entries.totals.rows.values():
                    entries.totals.merge(total)
                entries.lose(*self._entries.losses)
                self._entries = entries
            raise
