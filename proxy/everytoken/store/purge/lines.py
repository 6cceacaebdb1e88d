"""Takes a tenant out of a file of JSON lines: traces, or episodes that were exported."""

import codecs
import contextlib
import gzip
import io
import json
import math
import re
from collections import deque
from collections.abc import Iterator
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import IO, Any, cast

import msgspec

from everytoken.errors import UserError
from everytoken.files import NOT_UTF8, WIDE_STARTS, replacing
from everytoken.meter.record import is_key_hash
from everytoken.store import books, history, receipts
from everytoken.store.folder import TRACES, first_name, locked, made_at, suffix_of
from everytoken.store.purge.mentions import Mentions
from everytoken.store.purge.packed import JOINED, holds_packed
from everytoken.store.purge.search import Search, enter_damaged
from everytoken.store.schema import Records, count_traces, decode_head
from everytoken.store.seal import is_broken, is_sealed, was_sealed
from everytoken.store.strays import is_a_proxys, is_an_old_proxys, is_rewritten
from everytoken.store.usage import RENAMED

DAMAGED = -math.inf  # the arrival of what cannot be read, and may be theirs

_SEAM = re.compile(rb'(\0+|(?=\{"schema":))')
_TENANT = re.compile(rb'"tenant":\s*(null|"(?:[^"\\]|\\.)*")')
_PART_OF_A_RECORD = re.compile(rb'\{"|":|\d,\d')
_WIDE_KEY = '"tenant"'.encode("utf-16-le")[:-1]  # in either order of bytes
_KEY_ID = re.compile(rb'"digest":\s*"([0-9a-f]{8})-')


class _Owned(msgspec.Struct):
    started_at: float
    tenant: Any = None
    replay_of: Any = None


_decode_owned = msgspec.json.Decoder(_Owned, strict=False).decode


def is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def unpacked(path: Path) -> io.BufferedIOBase:
    return gzip.open(path) if is_gzipped(path) else path.open("rb")


def is_wide(path: Path) -> bool:
    with unpacked(path) as file, contextlib.suppress(EOFError):
        return file.read(2) in WIDE_STARTS
    return False


def _lines(path: Path) -> Iterator[bytes]:
    with unpacked(path) as file:
        try:
            if is_wide(path):
                with io.TextIOWrapper(cast(IO[bytes], file), "utf-16", "replace") as texts:
                    yield from map(str.encode, texts)
            else:
                yield from file
        except EOFError:  # the line in which the gzip data is cut cannot be seen
            yield b'{"'


def _bare(text: bytes) -> bytes:
    return text.removeprefix(codecs.BOM_UTF8).strip()


def _arrival(text: bytes, search: Search, *, must_be_sealed: bool, is_old: bool) -> float | None:
    """That of a whole record of theirs. Raises ValueError for one that is not whole."""
    has_seal = is_sealed(text := _bare(text))
    if not has_seal and is_broken(text, must_be_sealed=must_be_sealed):
        raise ValueError
    try:
        owned = _decode_owned(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError from error
    has_key = isinstance(owned.tenant, str) and is_key_hash(owned.tenant)
    if has_key and not owned.replay_of and (digest := _KEY_ID.search(text)):
        search.secrets.add(digest[1].decode())
    is_theirs = search.is_theirs(owned.tenant, is_vouched_for=has_seal or is_old)
    return owned.started_at if is_theirs else None


def _may_be_theirs(damaged: bytes, search: Search, mentions: Mentions) -> bool:
    """What is too damaged to name its tenant may hold their answer, and no reader could use it."""
    try:
        names = [json.loads(name) for name in _TENANT.findall(damaged)]
    except ValueError:
        return True
    if not names:
        return mentions.are_in(damaged) or bool(_PART_OF_A_RECORD.search(damaged))
    # If the damage is in the name itself, the seal tells what that was.
    before, *_, after = _TENANT.split(_bare(damaged), 1)
    spelt = (json.dumps(name, ensure_ascii=False) for name in search.tenants)
    mended = (b'%b"tenant":%b%b' % (before, name.encode(errors="replace"), after) for name in spelt)
    return any(map(search.is_theirs, names)) or any(map(is_sealed, mended))


def _is_of_another_kind(piece: bytes) -> bool:
    """Whole JSON that is no record, such as a ledger's book, which other tenants may need."""
    try:
        _decode_owned(_bare(piece))
    except msgspec.ValidationError:
        with contextlib.suppress(ValueError, RecursionError):
            return isinstance(json.loads(_bare(piece)), dict)
    except (ValueError, RecursionError):
        pass
    return False


def _sifted(path: Path, search: Search) -> Iterator[list[tuple[bytes, float | None]]]:
    """Each line, or if it is damaged its pieces, each with its arrival if it is theirs."""
    is_utf16 = is_wide(path)
    is_old = not is_utf16 and is_an_old_proxys(path)
    arrival = partial(
        _arrival, search=search, must_be_sealed=receipts.has_seals(path), is_old=is_old
    )
    mentions = cache(lambda: Mentions(search))

    def of_piece(piece: bytes) -> float | None:
        try:
            return arrival(piece)
        except ValueError:
            if not _may_be_theirs(piece, search, mentions()):
                return None
            if not made_at(path) and _is_of_another_kind(piece):
                raise UserError(JOINED) from None
            return DAMAGED

    for line in _lines(path):
        try:
            yield [(line, arrival(line))]
        except ValueError:
            if is_utf16 and line.strip():  # it may be anyone's records, in another encoding
                raise UserError(f"it has a damaged line, and is {NOT_UTF8}") from None
            if holds_packed(line) or _WIDE_KEY in line:
                raise UserError(JOINED) from None
            yield [(piece, of_piece(piece)) for piece in filter(None, _SEAM.split(line))]


def theirs(path: Path, search: Search, *, is_growing: bool = False) -> list[float]:
    """Their arrivals. A line that is there twice counts once."""
    lines = (
        line for line in _sifted(path, search) if line[-1][0].endswith(b"\n") or not is_growing
    )
    pieces = enumerate(each for line in lines for each in line if each[1] is not None)
    once = {n if at == DAMAGED else hash(_bare(piece)): at for n, (piece, at) in pieces}
    return [at for at in once.values() if at is not None]


def tenants_in(path: Path) -> Iterator[str]:
    """That of each line, even if it is damaged."""
    for name in chain.from_iterable(map(_TENANT.findall, _lines(path))):
        with contextlib.suppress(ValueError):
            yield json.loads(name) or ""


def _others(path: Path, search: Search) -> Iterator[bytes]:
    for line in _sifted(path, search):
        kept = b"".join(piece for piece, at in line if at is None)
        if all(at is None for _, at in line):
            yield kept
        elif kept := kept.strip(b"\0\r\n"):
            yield kept + b"\n"


def _source_of(path: Path, search: Search, arrivals: list[float]) -> str:
    """For their totals. A file that was only renamed has left its receipt, and needs none."""
    if (mark := books.mark_of(path.name)) in search.deleted or is_a_proxys(path, search.receipts):
        return mark
    orphans = list(filter(None, map(receipts.read_receipt, search.orphans)))
    return "" if all(any(each.covers(at) for each in orphans) for at in arrivals) else RENAMED


def _keep_usage(path: Path, search: Search, *, source: str) -> None:
    """Until the file is replaced, the mark keeps readers from counting its traces twice."""
    mark, entries = books.mark_of(path.name), books.Entries()
    entered: set[str] = set()
    for book in books.readable_books(path.parent).values():
        entered.update(search.tenants if mark in book.deleted else book.purging.get(mark, ()))
    receipt = receipts.receipt_of(path)
    is_receipted = (
        not source or mark in search.deleted or receipt.name in search.receipts or receipt.exists()
    )
    counted, unvouched = set(), []
    for piece, at in chain.from_iterable(_sifted(path, search)):
        if at is None or at == DAMAGED:
            continue
        with contextlib.suppress(msgspec.DecodeError, ValueError):  # such as an episode
            record = decode_head(_bare(piece))
            key = (record.id, record.started_at)
            # Each folder totals its copy of a proxy's file, so that it can be read alone.
            is_copy = key in counted or search.totalled.get(key, mark) != mark
            counted.add(key)
            is_new = not (is_copy or record.tenant in entered)
            if is_new and search.receipts and is_rewritten(_bare(piece)):  # readers leave it out
                unvouched.append(at)
            elif is_new:
                unvouched += [at] * (not is_receipted and was_sealed(piece))
                entries.totals.add(record, cause="purge", source=source)
                entries.purging[mark] = sorted(search.tenants & search.met)
    if unvouched:
        entries.lose(books.unvouched(path, unvouched))
    books.enter(path.parent, entries)
    search.totalled |= dict.fromkeys(counted - search.totalled.keys(), source)


def _settle_mark(path: Path, search: Search, *, has_proxys_name: bool) -> None:
    """A proxy's file keeps its mark, since a backup may have it as it was. Other names recur."""
    mark = books.mark_of(path.name)
    with locked(path.parent / books.FOLDER):
        for book_path, book in books.readable_books(path.parent).items():
            if mark not in book.purging:
                continue
            if has_proxys_name:
                is_done = path.exists() and search.tenants.issuperset(book.purging[mark])
                book.purged_bytes[mark] = path.stat().st_size if is_done else 0
            elif names := [n for n in book.purging.pop(mark) if n not in search.tenants]:
                book.purging[mark] = names
            books.write_book(book_path, book)


def erase(path: Path, search: Search) -> int:
    """Replace the file with one that lacks them, and give their number. Hold its folder's lock."""
    if not (arrivals := theirs(path, search)):
        return 0
    keeps_usage = search.keeps_usage and not path.name.startswith(".")
    has_proxys_name = suffix_of(first_name(path.name)) == TRACES
    known = [at for at in arrivals if at != DAMAGED]
    with contextlib.suppress(OSError):  # on a full disk, erasing comes first
        books.enter(path.parent, books.Entries(history.before_taking_from([path])))
    if keeps_usage:
        _keep_usage(path, search, source=_source_of(path, search, known))
    if damaged := len(arrivals) - len(known):  # pieces, of which one trace may have left several
        records = Records(path, decode_head)
        with contextlib.suppress(UserError):
            deque(records, maxlen=0)
        damaged = min(damaged, records.lost or damaged)
    if damaged and (has_proxys_name or keeps_usage):
        enter_damaged(path.parent, "traces", damaged, path=path)
    receipt = receipts.receipt_of(path)
    receipt = receipt if receipt.exists() else search.receipts.get(receipt.name, receipt)
    receipts.lower(receipt, len(known) + damaged)
    was_a_proxys = has_proxys_name or receipts.lower_by_times(search.orphans, arrivals)
    if next(_others(path, search), None) is None:
        path.unlink()
    else:
        with replacing(path, like=path) as file:
            packer = gzip.GzipFile("", "wb", 6, file) if is_gzipped(path) else None
            with packer or contextlib.nullcontext():
                (packer or file).writelines(_others(path, search))
    with contextlib.suppress(OSError):  # on a full disk, erasing comes first
        receipts.settle(receipt, path, traces=count_traces(path))
        if keeps_usage:
            _settle_mark(path, search, has_proxys_name=has_proxys_name)
        elif known and was_a_proxys:
            search.enter_erased(path.parent, "traces", known)
    return len(known)
