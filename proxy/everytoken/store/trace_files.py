"""The files of traces and of steps that one proxy writes and deletes. Everything here blocks."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec

from everytoken.files import UnreadableError, read_own_lines, replacing
from everytoken.store import books, history, receipts
from everytoken.store.folder import STEPS, TRACES, CappedFolder, OpenFile, locked, made_at
from everytoken.store.schema import count_traces, decode_head
from everytoken.store.seal import is_broken, is_from_before_seals, is_sealed, resealed

Line = bytes | bytearray

_FILES_PER_CAP = 64
_SMALL_FILE_BYTES = 64 << 10  # starting a file costs as much as hundreds of lines
_FILES_PER_AGE = 8
# A string's quotes are escaped, so no name can look like this. A cut line lacks the bracket.
_IDS = re.compile(rb'"token_ids":\[[^\]\n]*\]?')


def _lines(path: Path) -> Iterator[bytes]:
    try:
        yield from read_own_lines(path)
    except UnreadableError:
        yield b"{"  # the rest of its gzip data, as one line that is cut


def _enter_traces(path: Path, entries: books.Entries, *, but: Sequence[str]) -> int:
    seen: set[tuple[str, float]] = set()
    receipt = receipts.read_receipt(receipts.receipt_of(path))
    damaged, must_be_sealed = 0, bool(receipt and receipt.is_sealed)
    unvouched = []  # arrivals, as in a copy that was given a proxy's name
    for line in _lines(path):
        try:
            record = None if is_broken(line, must_be_sealed=must_be_sealed) else decode_head(line)
        except (msgspec.DecodeError, ValueError, RecursionError):
            record = None
        if not record:
            damaged += 1
        elif (identity := (record.id, record.started_at)) not in seen:
            seen.add(identity)
            if not (receipt.spans(record.started_at) if receipt else is_from_before_seals(line)):
                unvouched.append(record.started_at)
            if record.tenant not in but:
                entries.totals.add(record, cause="cap")
    if receipt:
        lacking = receipt.traces - sum(receipt.covers(at) for _, at in seen)
        damaged = min(damaged, max(1, lacking))  # a trace may have become many lines
        entries.lose(books.loss_of_file(path, "traces", "missing", max(0, lacking - damaged)))
    elif receipts.is_damaged(receipts.receipt_of(path)):  # any of its time may be missing
        unvouched += made_at(path) or 0, path.stat().st_mtime
    if unvouched:
        entries.lose(books.unvouched(path, unvouched))
    entries.lose(books.loss_of_file(path, "traces", "damaged", damaged))
    entries.deleted.append(books.mark_of(path.name))
    return len(seen)


def _without_ids(line: bytes) -> bytes:
    """One that was damaged stays so."""
    bare = _IDS.sub(b'"token_ids":null', line)
    return resealed(bare) if is_sealed(line) else bare + b"\n"


class TraceFiles:
    def __init__(self, path: Path, *, max_bytes: int, on_deleted: Callable[[int], None]) -> None:
        self._folder = CappedFolder(
            path,
            holds="traces",
            suffixes=(TRACES, STEPS),
            max_bytes=max_bytes,
            file_bytes=max(max_bytes // _FILES_PER_CAP, min(max_bytes // 16, _SMALL_FILE_BYTES)),
            delete=self._delete,
            newest_book=lambda: books.newest_name(self.path),
        )
        self.path = self._folder.path
        self._on_deleted = on_deleted
        self._open: dict[str, OpenFile] = {}
        self._receipt = receipts.Receipt()  # of the open file of traces
        self._without_ids: set[Path] = set()

    def append(self, kind: str, lines: Sequence[Line], start: int) -> int:
        """Write `lines[start:]`, as many as the current file takes, and return how many.

        That is at least one. On an OSError, none of them is left in the file.
        """
        file, file_bytes = self._open.get(kind), self._folder.file_bytes
        if not (file and file.size + len(lines[start]) <= file_bytes and file.is_untouched):
            self._close(kind)
            file = self._open[kind] = self._folder.start(kind, first_bytes=len(lines[start]))
        end, size, is_new = start + 1, file.size + len(lines[start]), not file.size
        while end < len(lines) and size + len(lines[end]) <= file_bytes:
            size += len(lines[end])
            end += 1
        try:
            file.append(lines[start] if end == start + 1 else b"".join(lines[start:end]))
        except OSError:
            self._close(kind)
            raise
        if kind == TRACES:
            self._receipt = self._new_receipt() if is_new else self._receipt
            self._receipt.add(lines[start:end])
            receipts.write_receipt(receipts.receipt_of(file.path), self._receipt)
        if size >= file_bytes:
            self._close(kind)
        return end - start

    def _new_receipt(self) -> receipts.Receipt:
        receipt = receipts.Receipt(is_sealed=True)
        with contextlib.suppress(OSError):
            books.keep_stops(self.path)
        for last in receipts.receipts_in(self.path)[-1:]:
            receipt.previous = books.mark_of(receipts.file_of(last).name)
            receipt.previous_last_at = (receipts.read_receipt(last) or receipt).last_at
        with contextlib.suppress(OSError):
            path, book = books.newest(self.path)
            if path:
                receipt.book, receipt.additions = books.mark_of(path.name), book.additions
        return receipt

    def close(self) -> None:
        """The next line starts a new file."""
        for kind in list(self._open):
            self._close(kind)

    def _close(self, kind: str) -> None:
        if file := self._open.pop(kind, None):
            path = receipts.receipt_of(file.path)
            # Neither purge nor cap touches an open file, so a receipt that differs was replaced.
            if kind == TRACES and file.size and receipts.read_receipt(path) != self._receipt:
                receipts.write_receipt(path, self._receipt)
            file.close()

    def _delete(self, paths: list[Path]) -> None:
        """Only once the ledger has their usage."""
        book, entries, traces = books.newest(self.path)[1], books.Entries(), 0
        entries.lose(*history.before_taking_from([path for path in paths if path.suffix == TRACES]))
        for path in paths:
            mark = books.mark_of(path.name)
            with contextlib.suppress(FileNotFoundError):
                if not path.stat().st_size:  # as logrotate leaves it: the receipt is its copy's
                    path.unlink()
                elif path.suffix == STEPS:
                    count = sum(1 for _ in _lines(path))
                    entries.lose(books.loss_of_file(path, "steps", "cap", count))
                elif mark not in book.deleted:
                    traces += _enter_traces(path, entries, but=book.purging.get(mark, ()))
        books.enter(self.path, entries)
        for path in filter(Path.exists, paths):
            receipts.receipt_of(path).unlink(missing_ok=True)
            path.unlink(missing_ok=True)
        self._on_deleted(traces)

    def expire_ids(self, age_s: float) -> None:
        """Take the token ids out of each file whose first trace is past the age."""
        file = self._open.get(TRACES)
        if file and time.time() - file.started_at > age_s / _FILES_PER_AGE:
            self._close(TRACES)
        old = {path for path in self._folder.older_than(age_s) if path.suffix == TRACES}
        self._without_ids &= old
        for path in sorted(old - self._without_ids):
            with locked(self.path), contextlib.suppress(FileNotFoundError):
                for draft in self.path.glob(f".{path.name}.*"):  # of a proxy that was killed
                    draft.unlink()
                if any(map(_IDS.search, _lines(path))):
                    with replacing(path, like=path) as new:
                        new.writelines(map(_without_ids, _lines(path)))
                    receipts.settle(receipts.receipt_of(path), path, traces=count_traces(path))
            self._without_ids.add(path)
