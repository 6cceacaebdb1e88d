"""Finds what somebody took out of a run by hand: traces, and books of the ledger."""

import contextlib
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from math import inf
from pathlib import Path
from typing import NamedTuple

from everytoken.errors import UserError
from everytoken.files import read_start
from everytoken.selection import Selection, local_time
from everytoken.store import books, receipts
from everytoken.store.copies import Books
from everytoken.store.discovery import Found
from everytoken.store.folder import TRACES, first_name, follows, made_at, suffix_of, tag_of
from everytoken.store.schema import heads_in
from everytoken.store.seal import has_a_seal
from everytoken.store.stops import Written

_Known = dict[Path, receipts.Receipt | None]  # None if it is damaged or gone
_Stopped = dict[Path, list[Written]]  # by folder


class Missing(NamedTuple):
    traces: int
    warnings: list[str]
    orphans: list[receipts.Receipt]  # whose files' names are nowhere, and not in the ledger either
    unreadable: Sequence[str] = ()  # warnings of receipts, which may have told of any number more


def _breaks(
    known: _Known, found: Found, *, deleted: set[str], chosen: Selection, stopped: _Stopped
) -> list[str]:
    """A warning of files that went with their receipts, or that an earlier copy has replaced."""
    until: dict[str, float] = {}  # the latest arrival that the run has of each file
    written: dict[str, float] = {}  # and the most traces
    for path, receipt in known.items():
        mark = books.mark_of(receipts.file_of(path).name)
        until[mark] = max(until.get(mark, -inf), receipt.last_at if receipt else inf)
        written[mark] = max(written.get(mark, 0), receipt.written if receipt else inf)
    there = {books.mark_of(file.name): inf for file in found.traces}
    until, written = there | until, there | written
    folders = set(found.folders)  # files that are named one by one leave out others on purpose
    gaps = [
        (receipt.previous_last_at, path.parent)
        for path, receipt in known.items()
        if receipt
        and receipt.previous
        and receipt.previous not in deleted
        and receipt.previous_last_at >= chosen.since_s
        and until.get(receipt.previous, -inf) < min(receipt.previous_last_at, chosen.until_s)
        and path.parent in folders
    ]
    gaps += [
        (file.last_at, folder)
        for folder, files in stopped.items()
        for file in files
        if file.mark not in deleted
        and file.last_at >= chosen.since_s
        and file.first_at < chosen.until_s
        and written.get(file.mark, 0) < file.traces
    ]
    return [
        f"{folder} lacks traces from {local_time(at)} and before, so usage is too low: files were "
        "deleted, moved or outdated with their receipts. A later --since leaves them out"
        for at, folder in sorted(gaps)[-1:]
    ]


def _traces(known: _Known, found: Found, *, deleted: set[str], chosen: Selection) -> Missing:
    """A file counts wherever in the run it lies. Under a new name, it is known by its times."""
    copies = defaultdict(list)
    for file in found.traces:
        copies[first_name(file.name) if made_at(file) else None].append(file)
    renamed = cache(lambda: sorted(head.started_at for head in heads_in(copies[None])))
    lacking: dict[str, tuple[Path, int, receipts.Receipt]] = {}
    orphans = []
    for path, receipt in known.items():
        if not receipt or receipt.last_at < chosen.since_s or receipt.first_at >= chosen.until_s:
            continue
        file = receipts.file_of(path)
        with contextlib.suppress(OSError):
            if books.mark_of(file.name) in deleted or file.stat().st_size == receipt.size:
                continue
        heads = heads_in({file, *copies[file.name]})
        count = receipt.traces - sum(receipt.covers(head.started_at) for head in heads)
        if count > 0 and not file.exists() and not copies[file.name]:
            orphans.append(receipt)
            times = renamed()
            count -= bisect_right(times, receipt.last_at) - bisect_left(times, receipt.first_at)
        if count > 0 and receipts.read_receipt(path) == receipt:  # else the cap or a purge came
            lacking[file.name] = file, count, receipt
    if not lacking:
        return Missing(0, [], orphans)
    files, counts, short = zip(*lacking.values(), strict=True)
    first, last = min(r.first_at for r in short), max(r.last_at for r in short)
    more = f" and {len(files) - 1:,} more file(s)" if files[1:] else ""
    lost = (
        f"{sum(counts):,} trace(s) from {local_time(first)} to {local_time(last)} are missing "
        f"from {files[0]}{more}, so usage is too low: it was cut, edited, moved or deleted"
    )
    return Missing(sum(counts), [lost], orphans)


def _books(found: Found, read: Books, chosen: Selection) -> Iterator[str]:
    """Each book is named by the next, and the newest by a file beside the traces."""
    there = {first_name(path.name) for path in found.books}
    named = [path.with_name(book.previous) for path, book in read if book.previous]
    newest = {folder / books.FOLDER: books.newest_name(folder) for folder in found.folders}
    # One that is there now was begun during this reading.
    named += [at / name for at, name in newest.items() if name and not (at / name).exists()]
    lacking = {
        path.parent
        for path in named
        if path.name not in there and books.reaches(path, chosen.since_s)
    }
    # Copies of the traces alone have only their names to tell of a ledger.
    tags = set(map(tag_of, there))
    for file in found.traces:
        if follows(file) not in (None, *tags) and (made_at(file) or 0) >= chosen.since_s:
            lacking.add(file.parent / books.FOLDER)
    # And a shell's `*.jsonl` names the traces that are left, and not the totals of the others.
    homes = {run.parent for run in found.runs if suffix_of(first_name(run.name)) == TRACES}
    for home in sorted(homes):
        if any(path.name not in there for path in books.books_of(home)):
            lacking.discard(home / books.FOLDER)
            yield f"{home / books.FOLDER} tells of other requests, and is left out: give {home}"
    for folder in sorted(lacking):
        yield f"{folder} is missing, or some of its files are, so usage may be too low"


def _outdated(known: _Known, read: Books) -> Iterator[str]:
    """Books over which an earlier copy was put, as from a backup."""
    told = [(books.mark_of(b.previous), b.previous_additions) for _, b in read if b.previous]
    told += [(receipt.book, receipt.additions) for receipt in known.values() if receipt]
    most = dict(sorted(told))
    for path, book in read:
        if book.additions < (additions := most.get(books.mark_of(path.name), 0)):
            with contextlib.suppress(OSError, ValueError):
                if books.read_book(path).additions >= additions:  # during this reading
                    continue
            yield f"{path} is an earlier copy than the files beside it, so usage may be too low"


def _zipped(found: Found) -> Iterator[str]:
    """`gzip -r` takes the hidden files too."""
    for folder in found.folders:
        if not all(path.with_suffix("").exists() for path in folder.glob(".everytoken-*.gz")):
            yield (
                f"the hidden files of {folder} are zipped, so losses cannot be seen: gunzip "
                f"{folder / '.everytoken-*.gz'}"
            )


def without_receipts(found: Found) -> list[Path]:
    """The folder of a copy that a shell's `*` has made. Files of 0.2.0 never had any, nor seals."""
    if any(next(folder.glob(".everytoken-*"), None) for folder in found.folders):
        return []
    for file in [file for file in found.traces if made_at(file) and found.folders][-1:]:
        with contextlib.suppress(UserError):
            if has_a_seal(read_start(file)) and not receipts.receipt_of(file).exists():
                return [file.parent]
    return []


def receipts_of(found: Found) -> _Known:
    paths = [path for folder in found.folders for path in receipts.receipts_in(folder)]
    paths += [receipts.receipt_of(run) for run in found.runs if made_at(run)]
    return {path: receipts.read_receipt(path) for path in paths}


def missing_from(
    found: Found,
    read: Books,
    chosen: Selection,
    *,
    known: _Known,
    deleted: set[str],
    stopped: _Stopped,
) -> Missing:
    """`read` are the books of the period, and `deleted` their marks."""
    missing = _traces(known, found, deleted=deleted, chosen=chosen)
    missing.warnings.extend([*_books(found, read, chosen), *_outdated(known, read)])
    damaged = sorted(path for path in known if not known[path] and receipts.is_damaged(path))
    said = [f"{path} is damaged, so traces may be missing unseen: delete it" for path in damaged]
    said += _breaks(known, found, deleted=deleted, chosen=chosen, stopped=stopped)
    said += _zipped(found)
    return missing._replace(unreadable=said)
