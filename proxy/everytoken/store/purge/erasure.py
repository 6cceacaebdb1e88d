"""A purge, in three steps: running proxies forget, every file is erased, and all is read again.

It looks at every file below a run, by its content and whatever its name. Each file is changed in
one step under its folder's lock, so a purge can be killed, repeated, or run beside another.
"""

import contextlib
import math
import os
import re
import time
import zlib
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from everytoken.errors import UserError
from everytoken.files import WIDE_STARTS, is_text
from everytoken.store import books
from everytoken.store.captures.format import FOLDER, SIGNATURE_START
from everytoken.store.discovery import is_bookkeeping, is_indented, starts_a_trace, walk
from everytoken.store.folder import (
    CAPTURES,
    RECEIPT,
    STEPS,
    TRACES,
    is_held,
    locked,
    suffix_of,
)
from everytoken.store.orders import give_orders
from everytoken.store.purge import frames, garbled, lines, totals
from everytoken.store.purge.mentions import Mentions, is_named_after_them
from everytoken.store.purge.packed import JOINED, UNSEARCHABLE, holds_packed, starts_packed
from everytoken.store.purge.search import Search
from everytoken.store.receipts import receipt_of
from everytoken.store.strays import is_a_proxys

_THEIRS = {"traces": lines.theirs, "captures": frames.theirs, "totals": totals.theirs}
_ERASE = {"traces": lines.erase, "captures": frames.erase, "totals": totals.erase}
_LIKENESS = {"traces": garbled.in_traces, "foreign": garbled.in_text}
_DRAFT = re.compile(r"\.(everytoken-.*\.jsonl?)(\.gz)?\.\w+")
_EPISODE = re.compile(r'\{"schema": ?\d+, ?"session"')
_START_BYTES, _PIECE_BYTES, _OVERLAP_BYTES = 1 << 16, 1 << 20, 4096
_LOCK_WAIT_S = 120.0
_TROUBLE = (OSError, EOFError, zlib.error, UserError)


@dataclass
class Erasure:
    erased: Counter[str] = field(default_factory=Counter)  # traces, captures and totals
    proxies: int = 0  # that forgot the tenant
    arrived_since: int = 0  # traces of requests that came after the purge began
    foreign: int = 0  # files that are none of ours, and do not name the tenant
    left: list[str] = field(default_factory=list)  # each place that may still hold the tenant


def _kind(path: Path) -> str:
    if (draft := _DRAFT.fullmatch(path.name)) and suffix_of(draft[1]):
        return "draft"
    ours = suffix_of(path.name.removesuffix(".gz"))
    with lines.unpacked(path) as file:
        start = b""
        with contextlib.suppress(EOFError):  # which the whole reading meets again
            start = file.read1(_START_BYTES)
    is_plain = not lines.is_gzipped(path)
    if start.startswith(SIGNATURE_START) or CAPTURES in (ours, path.suffix):
        return "captures" if is_plain else "packed"
    if starts_packed(start):
        return "packed"
    if not path.stat().st_size or ours == STEPS or is_bookkeeping(path):
        return "nameless"
    is_a_book = ours == books.SUFFIX or start.startswith(b'{"ledger":')
    if is_a_book and is_plain != (path.suffix == ".gz"):
        return "totals"
    text = start.decode("utf-16" if start.startswith(WIDE_STARTS) else "utf-8-sig", "replace")
    first = text.lstrip().partition("\n")[0]
    is_ours = first.startswith("{") and (starts_a_trace(first) or _EPISODE.match(first))
    if (is_ours or ours == TRACES) and not is_indented(text):
        return "traces"
    return "foreign" if is_text(text) else "packed"


def _files(runs: Sequence[Path], trouble: list[str]) -> Iterator[Path]:
    """Each once, under its real name."""
    seen = set()
    for run in runs:
        for _, paths in walk(run, hidden=True, trouble=trouble):
            for path in paths:
                if (real := path.resolve()) not in seen:
                    seen.add(real)
                    yield path if real == path.absolute() else real


def _cause(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error)


def _erase(path: Path, search: Search, erasure: Erasure, *, kinds: Container[str]) -> str | None:
    """What kept it from that, if anything."""
    try:
        if (kind := _kind(path)) not in kinds:
            return None
        with locked(path.parent, wait_s=_LOCK_WAIT_S) as folder:
            if kind == "draft":  # under the lock, its writer can only have been killed
                path.unlink()
            elif is_held(path):
                return "a replay or an older proxy is writing to it, so stop that first"
            elif count := _ERASE[kind](path, search):
                erasure.erased[kind] += count
                with contextlib.suppress(OSError):
                    os.fsync(folder)
    except _TROUBLE as error:
        return _cause(error)
    return None


def _left_in_text(path: Path, search: Search) -> str | None:
    mentions, before = Mentions(search), b""
    with lines.unpacked(path) as file:
        for piece in iter(partial(file.read, _PIECE_BYTES), b""):
            if mentions.are_in(text := before + piece):
                return "it names the tenant, and is not as everytoken stores it: delete or edit it"
            if holds_packed(text):
                return JOINED
            before = piece[-_OVERLAP_BYTES:]
    return None


def _left_in(path: Path, search: Search, erasure: Erasure, *, new_from: float) -> str | None:
    try:
        kind = _kind(path)
        if kind == "packed":
            return UNSEARCHABLE
        if kind == "draft" and path.exists():
            return "it is a leftover that may hold the tenant"
        if kind == "foreign" and (left := _left_in_text(path, search)):
            return left
        arrivals = _THEIRS[kind](path, search, is_growing=is_held(path)) if kind in _THEIRS else []
        if kind in _LIKENESS and (text := _LIKENESS[kind](path, search)):
            return f"{text!r} in it may be the name in another encoding: delete or edit it"
    except _TROUBLE as error:
        return _cause(error) if path.exists() else None
    if old := sum(at < new_from for at in arrivals):
        return f"it still holds {old:,} of the tenant's {kind}"
    erasure.foreign += kind == "foreign"
    erasure.arrived_since += len(arrivals) * (kind == "traces")
    return None


def _given_name(path: Path, runs: Sequence[Path]) -> Path | None:
    """Its path below the run, unless everytoken named it."""
    if is_bookkeeping(path) or suffix_of(path.name.removesuffix(".gz")):
        return None
    home = path.resolve().parent
    above = [run for run in map(Path.resolve, runs) if home.is_relative_to(run)]
    return home.relative_to(max(above, default=home)) / path.name


def _beside(runs: Sequence[Path]) -> Iterator[tuple[Path, Path]]:
    """Where only a part of a proxy's folder is named, that folder with each file of the rest."""
    parts = (FOLDER, books.FOLDER)
    homes = {run.resolve().parent for run in runs if suffix_of(run.name.removesuffix(".gz"))}
    homes |= {run.resolve() for run in runs if run.resolve().name in parts}
    named = {path.resolve() for path in _files(runs, [])} if homes else set()
    for home in sorted({home.parent if home.name in parts else home for home in homes}):
        for folder in (home, *(home / part for part in parts)):
            for path in sorted(folder.glob("everytoken-*")):
                if path.is_file() and path.resolve() not in named:
                    yield home, path


def _choose_lots(runs: Sequence[Path], search: Search) -> None:
    """Meet every tenant first, so that what the ledger will keep casts doubt on no other."""
    for path in _files(runs, []):
        with contextlib.suppress(*_TROUBLE):
            if (kind := _kind(path)) in ("traces", "totals"):
                _THEIRS[kind](path, search)
    others = search.others - search.tenants
    search.lot_bits = books.bits_to_tell(search.tenants, others=[None, *others])


def purge(runs: Sequence[Path], search: Search) -> Erasure:
    """It goes on past any trouble, and `left` tells of it."""
    if not search.keeps_usage:
        _choose_lots(runs, search)
    erasure, began_at = Erasure(), time.time()
    earlier = set(_files(runs, []))
    search.receipts = {path.name: path for path in earlier if path.suffix == RECEIPT}
    owned = {receipt_of(path).name for path in earlier}
    search.orphans = [path for path in earlier if path.suffix == RECEIPT and path.name not in owned]
    folders = {path.parent.resolve() for path in earlier}
    folders |= {folder.parent for folder in folders if folder.name in (FOLDER, books.FOLDER)}
    for folder in folders if search.keeps_usage else ():
        with contextlib.suppress(OSError):
            search.deleted.update(*(book.deleted for book in books.readable_books(folder).values()))
    lot_bits = None if search.keeps_usage else search.lot_bits
    erasure.proxies = give_orders(
        sorted(folders), search.tenants, lot_bits=lot_bits, trouble=erasure.left
    )
    # Totals go last, since the cap may meanwhile turn traces into totals. Other files
    # follow a proxy's own, of which they may be copies.
    for kinds in (["draft"], ["captures", "traces"], ["totals"]):
        for path in sorted(_files(runs, []), key=lambda p: not is_a_proxys(p, search.receipts)):
            _erase(path, search, erasure, kinds=kinds)
    for path in _files(runs, erasure.left):
        # A proxy has closed the files that were there before, so nothing in them is new.
        is_old = path in earlier and path.parent.name != books.FOLDER
        check = partial(_left_in, path, search, erasure, new_from=math.inf if is_old else began_at)
        if check():
            # Once more: a proxy may have been killed meanwhile, or a full disk have some room now.
            obstacle = _erase(path, search, erasure, kinds=["draft", *_ERASE])
            if left := check():
                history = (up for up in path.parents if up.name == ".git" and left == UNSEARCHABLE)
                place = str(next(history, path))
                erasure.left.append(": ".join(dict.fromkeys(filter(None, (place, left, obstacle)))))
        elif (name := _given_name(path, runs)) and is_named_after_them(name, search):
            erasure.left.append(f"{path}: it is named after the tenant: delete or rename it")
    for home, path in _beside(runs):
        if left := _left_in(path, search, Erasure(), new_from=began_at):
            erasure.left.append(f"{path}: {left}: give the whole folder, {home}")
    erasure.left = list(dict.fromkeys(erasure.left))
    return erasure
