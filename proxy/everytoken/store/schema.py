"""Turns the lines of a trace file into records, and says what is wrong with a line.

`meter.record.Record` is the one definition of a trace's keys. A key that is added there is written,
read and given to Python with no other change.
"""

import contextlib
import errno
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from math import nan
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import msgspec

from everytoken.errors import UserError
from everytoken.files import NOT_UTF8, UnreadableError, read_lines, read_start
from everytoken.meter.record import SCHEMA, Record
from everytoken.store.folder import suffix_of
from everytoken.store.receipts import read_receipt, receipt_of
from everytoken.store.seal import has_a_seal, is_broken, is_sealed

ONE_A_LINE = "; a trace is one JSON object a line, as `jq -c` writes it"
_NAMING_BYTES = 200  # at the start of a trace, which hold its id and its arrival
_EARLIER_LINES = 500  # from which `explain` learns an engine's speed, however short the period

_Lines = Iterator[tuple[int, bytes]]


class _Versioned(Protocol):
    @property
    def schema(self) -> int: ...


R = TypeVar("R", bound=_Versioned)


class _Version(msgspec.Struct):
    schema: int = SCHEMA


class Head(Record, kw_only=True, gc=False):
    """A trace whose choices, which are most of its line, are not parsed."""

    choices: msgspec.Raw = msgspec.Raw(b"[]")  # type: ignore[assignment]


class _Times(msgspec.Struct, gc=False):
    started_at: float
    duration_s: float
    schema: int = SCHEMA


# Not strict: a trace that went through a data frame has counts such as 6000.0.
decode_trace = msgspec.json.Decoder(Record, strict=False).decode
decode_head = msgspec.json.Decoder(Head, strict=False).decode
_decode_times = msgspec.json.Decoder(_Times, strict=False).decode


def end_of(line: bytes) -> float:
    """When its request ended, by what a proxy writes before the choices. Otherwise NaN."""
    try:
        times = _decode_times(line[: line.index(b',"choices":')] + b"}")
    except (msgspec.DecodeError, ValueError, RecursionError):
        return nan
    is_known = times.schema == SCHEMA and not is_broken(line)
    return times.started_at + times.duration_s if is_known else nan


def _near(lines: _Lines, from_s: float, seen: set[int]) -> _Lines:
    kept: deque[tuple[int, bytes]] = deque(maxlen=_EARLIER_LINES)
    for number, line in lines:
        kept.append((number, line))
        if not end_of(line) < from_s:
            break
        seen.add(hash(line[:_NAMING_BYTES]))
    yield from chain(kept, lines)


class Records(Generic[R]):
    """A file's records, each with its line's number.

    A line that is cut, or has changed since it was sealed, is left out with a warning. So is any
    damaged line in a file that a proxy wrote. In another file that is an error, since it more
    likely shows a fault of the tool that made it.
    Of the lines at its start that ended before `from_s`, only the last few hundred are read.
    """

    def __init__(
        self,
        path: Path,
        decode: Callable[[bytes], R],
        *,
        warnings: list[str] | None = None,
        from_s: float | None = None,
    ) -> None:
        self.lost = 0  # once all is read: how many records were damaged
        self._path, self._decode, self._from_s = path, decode, from_s
        self._warnings = [] if warnings is None else warnings
        self._left_out: dict[int, str] = {}  # what is wrong with each line
        self._is_ours = bool(suffix_of(path.name.removesuffix(".gz")))

    def __iter__(self) -> Iterator[tuple[int, R]]:
        path, seen, left_out = self._path, set[int](), self._left_out
        receipt = read_receipt(receipt_of(path))
        must_be_sealed, lines = receipt and receipt.is_sealed, read_lines(path)
        try:
            for number, line in lines if self._from_s is None else _near(lines, self._from_s, seen):
                is_sound = is_sealed(line) if must_be_sealed else not is_broken(line)
                if is_sound and (record := self._record(number, line)):
                    yield number, record
                    trace: Any = record  # only traces have receipts
                    if receipt and number not in left_out and receipt.covers(trace.started_at):
                        seen.add(hash(line[:_NAMING_BYTES]))
                else:
                    left_out[number] = "cut short" if _is_cut(line) else "damaged"
        except UnreadableError as error:
            if not self._is_ours:
                raise
            if not path.exists():
                raise FileNotFoundError(errno.ENOENT, "it was deleted", str(path)) from None
            self._warnings.append(f"{error}, so the rest of it is left out")
        self.lost = len(left_out)
        # Damage may join lines or blank them, so a receipt that still stands counts better.
        if receipt and receipt == read_receipt(receipt_of(path)):
            # Those of a file of another size count as missing.
            self.lost = max(0, receipt.traces - len(seen)) * (receipt.size == path.stat().st_size)
        if left_out or self.lost:
            number, fault = next(iter(left_out.items()), (0, "overwritten"))
            place = f"{path}, line {number}: the line" if number else f"{path}: a line"
            count = max(len(left_out), self.lost)
            more = f", as are {count - 1:,} more" * (count > 1)
            self._warnings.append(f"{place} is {fault}, and is left out{more}")

    def refuse(self, number: int, cause: object) -> None:
        """The line that was read last is no record."""
        self._is_ours = self._is_ours or has_a_seal(read_start(self._path))  # but renamed
        if not self._is_ours:
            raise UserError(f"{self._path}, line {number}: not a trace record: {cause}") from None
        self._left_out[number] = f"damaged ({cause})"

    def _record(self, number: int, line: bytes) -> R | None:
        try:
            if (record := self._decode(line)).schema == SCHEMA:
                return record
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            if _schema_of(line) == SCHEMA:
                if not _is_cut(line):
                    hint = ONE_A_LINE * line.startswith((b"[", b'"'))
                    is_text = line.decode(errors="ignore").encode() == line
                    self.refuse(number, f"{error}{hint}" if is_text else NOT_UTF8)
                return None
        raise UserError(
            f"{self._path}, line {number}: schema {_schema_of(line)} is unknown to this version; "
            "upgrade everytoken"
        )


def heads_in(files: Iterable[Path]) -> Iterator[Head]:
    """Each trace that can be read, once. What cannot is for the reading of the traces to tell."""
    seen = set()
    for file in files:
        with contextlib.suppress(OSError, UserError):
            for _, head in Records(file, decode_head):
                if (identity := hash((head.id, head.started_at))) not in seen:
                    seen.add(identity)
                    yield head


def count_traces(file: Path) -> int:
    return sum(1 for _ in heads_in([file]))


def _is_cut(line: bytes) -> bool:
    for ending in (b"", b"0"):  # half a number, such as `1.`, lacks a digit
        try:
            msgspec.json.decode(line + ending, type=msgspec.Raw)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            if "truncated" in str(error):
                return line.startswith(b"{")
    return False


def _schema_of(line: bytes) -> int:
    try:
        return msgspec.json.decode(line, type=_Version).schema
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return SCHEMA
