"""A recording's requests by arrival and by session. The index is on disk, so memory stays flat."""

import os
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from everytoken.errors import UserError
from everytoken.selection import EVERYTHING, Selection
from everytoken.store.captures.file import (
    CaptureFile,
    RecentParts,
    entries_of,
    open_capture,
)
from everytoken.store.captures.format import Content, Entry
from everytoken.store.discovery import find
from everytoken.store.folder import made_at
from everytoken.store.ledger import read_ledger
from everytoken.store.schema import heads_in
from everytoken.store.vouched import lacking, settled_at, was_captured

_RECENT_BYTES = 16 << 20
_PAGE = 64
_decode_entry = msgspec.msgpack.Decoder(Entry).decode


class Stored(NamedTuple):
    """A request, and where its content lies."""

    row: int
    entry: Entry
    file: int
    offset: int


def _session_of(entry: Entry) -> bytes | None:
    """Two tenants may pick the same name."""
    return None if entry.session is None else msgspec.msgpack.encode((entry.tenant, entry.session))


class Index:
    """Files stay open, so a proxy that goes on recording may delete them. One thread at a time."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self.requests = 0
        self._files: list[CaptureFile] = []
        # The empty name asks for a private file, which SQLite unlinks at once.
        self.database = sqlite3.connect("", check_same_thread=False)
        self.database.executescript(
            "PRAGMA journal_mode = OFF;"
            "CREATE TABLE requests (started_at REAL, session BLOB, entry BLOB, file INT, at INT);"
            "CREATE INDEX by_arrival ON requests (started_at);"
            "CREATE INDEX by_session ON requests (session, started_at) WHERE session NOT NULL;"
        )

    def close(self) -> None:
        self.database.close()
        while self._files:
            os.close(self._files.pop().descriptor)

    def add(self, entry: Entry, *, file: int = 0, offset: int = 0) -> int:
        values = (entry.started_at, _session_of(entry), msgspec.msgpack.encode(entry), file, offset)
        self.database.execute("INSERT INTO requests VALUES (?, ?, ?, ?, ?)", values)
        self.requests += 1
        return self.requests

    def remove(self, stored: Stored) -> None:
        """Nothing may be added afterwards."""
        self.database.execute("DELETE FROM requests WHERE rowid = ?", (stored.row,))
        self.requests -= 1

    def add_captures(self, paths: Iterable[Path], *, chosen: Selection = EVERYTHING) -> None:
        recent = RecentParts(_RECENT_BYTES)
        for path in paths:
            try:
                file = open_capture(path, recent=recent)
            except UserError as error:
                self.warnings.append(f"{error}, so it is left out")
                continue
            if file:
                self._files.append(file)
                for frame, entry in entries_of(file, chosen=chosen, warnings=self.warnings):
                    self.add(entry, file=len(self._files) - 1, offset=frame.offset)

    def content(self, stored: Stored) -> Content | None:
        """None if it was dropped, or is damaged."""
        try:
            file = self._files[stored.file]
            return None if stored.entry.is_dropped else file.content(stored.offset)
        except ValueError:
            return None

    def most_alike(self, stored: Stored) -> Stored | None:
        """The earlier request that this one was stored against."""
        try:
            file = self._files[stored.file]
            base = file.frame(stored.offset).base
            return Stored(0, file.entry(base), stored.file, base) if base else None
        except ValueError:
            return None

    def has(self, started_at: float) -> bool:
        query = "SELECT 1 FROM requests WHERE started_at = ?"
        return bool(self.database.execute(query, (started_at,)).fetchone())

    def by_arrival(self) -> Iterator[Stored]:
        return self._select("1", ())

    def openers(self) -> Iterator[Stored]:
        """By arrival, the requests that follow none in a session."""
        return self._select(
            "session IS NULL OR rowid = (SELECT rowid FROM requests AS other "
            "WHERE other.session = requests.session ORDER BY started_at, rowid LIMIT 1)",
            (),
        )

    def session(self, opener: Stored, *, page: int = _PAGE) -> Iterator[Stored]:
        """By arrival, the opener and the rest of its session."""
        if (session := _session_of(opener.entry)) is None:
            return iter((opener,))
        return self._select("session = ?", (session,), page=page)

    def _select(
        self, condition: str, values: tuple[bytes, ...], *, page: int = _PAGE
    ) -> Iterator[Stored]:
        """A page at a time, so that thousands of sessions can be under way with no cursor open."""
        query = (
            f"SELECT rowid, entry, file, at FROM requests WHERE ({condition}) "
            "AND (started_at, rowid) > (?, ?) ORDER BY started_at, rowid LIMIT ?"
        )
        after = (float("-inf"), 0)
        while rows := self.database.execute(query, (*values, *after, page)).fetchall():
            for row, encoded, file, offset in rows:
                entry = _decode_entry(encoded)
                after = (entry.started_at, row)
                yield Stored(row, entry, file, offset)


def _absent(index: Index, traces: list[Path], chosen: Selection) -> Iterator[tuple[float, float]]:
    """The arrival and the duration of each request that was captured, and is not in the index."""
    for trace in heads_in(filter(made_at, traces)):
        at = trace.started_at
        if was_captured(trace) and chosen.holds(at, trace.tenant) and not index.has(at):
            yield at, trace.duration_s


def index_of(
    runs: Path | Iterable[Path], *, chosen: Selection = EVERYTHING, of_purges: bool = True
) -> Index:
    """The caller closes it. A run with nothing captured is an error."""
    found = find([runs] if isinstance(runs, Path) else runs, chosen)
    run = ", ".join(map(str, found.runs))
    until_s, traces = settled_at(found), found.traces
    found.traces = []  # so that the ledger need not read any
    ledger = read_ledger(found, chosen)
    lost = ledger.warnings("captures", of_purges=of_purges)
    index = Index()
    index.warnings += [*found.warnings, *lost]
    try:
        index.add_captures(found.captures, chosen=chosen)
        absent = _absent(index, traces, chosen)
        missing = lacking("captures", absent, losses=ledger.untotalled, until_s=until_s)
        index.warnings += missing
        if not (found.captures or lost or missing):
            raise UserError(
                f"{run} holds no captured requests: record with "
                "`everytoken serve --trace-dir DIR --capture shape` or `--capture full`"
            )
        if not index.requests:
            causes = "".join(f"; {warning}" for warning in index.warnings)
            raise UserError(f"{run} holds no captured {chosen.describe() or 'requests'}{causes}")
    except BaseException:
        index.close()
        raise
    return index
