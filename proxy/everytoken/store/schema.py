"""Turns the lines of a trace file into records, and says what is wrong with a line.

`meter.record.Record` is the one definition of a trace's keys. A key that is added there is written,
read and given to Python with no other change.
"""

import errno
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain
from math import nan
from pathlib import Path
from typing import Protocol, TypeVar

import msgspec

from everytoken.errors import UserError
from everytoken.files import UnreadableError, read_lines
from everytoken.meter.record import SCHEMA, Record
from everytoken.store.folder import suffix_of

_ONE_A_LINE = "; a trace is one JSON object a line, as `jq -c` writes it"
_EARLIER_LINES = 500  # from which `explain` learns an engine's speed, however short the period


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


def end_of(line: str) -> float:
    """When its request ended, by what a proxy writes before the choices. Otherwise NaN."""
    try:
        times = _decode_times(line[: line.index(',"choices":')] + "}")
    except (msgspec.DecodeError, ValueError, RecursionError):
        return nan
    return times.started_at + times.duration_s if times.schema == SCHEMA else nan


def _near(lines: Iterator[tuple[int, str]], from_s: float) -> Iterator[tuple[int, str]]:
    kept: deque[tuple[int, str]] = deque(maxlen=_EARLIER_LINES)
    for number, line in lines:
        kept.append((number, line))
        if not end_of(line) < from_s:
            break
    yield from chain(kept, lines)


def read_records(
    path: Path, *, decode: Callable[[str], R], warnings: list[str], from_s: float | None = None
) -> Iterator[tuple[int, R]]:
    """A file's records, each with its line's number.

    A cut line is left out with a warning, and so is a damaged one in a file that a proxy wrote. In
    any other file that is an error, since it more likely shows a fault of the tool that made it.
    Of the lines at its start that ended before `from_s`, only the last few hundred are read.
    """
    is_ours = bool(suffix_of(path.name.removesuffix(".gz")))
    lines = read_lines(path, checked=not is_ours)
    if from_s is not None:
        lines = _near(lines, from_s)
    if not is_ours:
        yield from _records(path, lines, decode=decode, warnings=warnings, damaged=None)
        return
    damaged: list[int] = []
    try:
        yield from _records(path, lines, decode=decode, warnings=warnings, damaged=damaged)
    except UnreadableError as error:
        if not path.exists():
            raise FileNotFoundError(errno.ENOENT, "it was deleted meanwhile", str(path)) from None
        warnings.append(f"{error}, so the rest of it is left out")
    if damaged:
        more = f", as are {len(damaged) - 1:,} more" if damaged[1:] else ""
        warnings.append(f"{path}, line {damaged[0]}: the line is damaged, and is left out{more}")


def _records(
    path: Path,
    lines: Iterator[tuple[int, str]],
    *,
    decode: Callable[[str], R],
    warnings: list[str],
    damaged: list[int] | None,
) -> Iterator[tuple[int, R]]:
    for number, line in lines:
        try:
            record = decode(line)
            schema = record.schema
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            if _is_cut(line):
                warnings.append(f"{path}, line {number}: the line is cut short, and is left out")
                continue
            schema = _schema_of(line)
            if schema == SCHEMA and damaged is not None:
                damaged.append(number)
                continue
            if schema == SCHEMA:
                hint = _ONE_A_LINE if line.startswith(("[", '"')) else ""
                raise UserError(
                    f"{path}, line {number}: not a trace record: {error}{hint}"
                ) from None
        if schema != SCHEMA:
            raise UserError(
                f"{path}, line {number}: schema {schema} is unknown to this version; "
                "upgrade everytoken"
            )
        yield number, record


def _is_cut(line: str) -> bool:
    for ending in ("", "0"):  # half a number, such as `1.`, lacks a digit
        try:
            msgspec.json.decode(line + ending, type=msgspec.Raw)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            if "truncated" in str(error):
                return line.startswith("{")
    return False


def _schema_of(line: str) -> int:
    try:
        return msgspec.json.decode(line, type=_Version).schema
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return SCHEMA
