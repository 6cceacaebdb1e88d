"""Turns the lines of a trace file into records, and says what is wrong with a line."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol, TypeVar

import msgspec

from everytoken.errors import UserError
from everytoken.files import read_lines
from everytoken.meter.record import SCHEMA

_ONE_A_LINE = "; a trace is one JSON object a line, as `jq -c` writes it"


class _Versioned(Protocol):
    @property
    def schema(self) -> int: ...


R = TypeVar("R", bound=_Versioned)


class _Version(msgspec.Struct):
    schema: int = SCHEMA


def read_records(
    path: Path, *, decode: Callable[[str], R], warnings: list[str]
) -> Iterator[tuple[int, R]]:
    """A file's records, each with its line's number. A cut line is left out, with a warning."""
    for number, line in read_lines(path):
        try:
            record = decode(line)
            schema = record.schema
        except (msgspec.DecodeError, RecursionError) as error:
            # A kill or a full disk cuts a line. Any other damage is not ours to guess at.
            if _is_cut(line):
                warnings.append(f"{path}, line {number}: the line is cut short, and is left out")
                continue
            schema = _schema_of(line)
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
        except (msgspec.DecodeError, RecursionError) as error:
            if "truncated" in str(error):
                return line.startswith("{")
    return False


def _schema_of(line: str) -> int:
    try:
        return msgspec.json.decode(line, type=_Version).schema
    except (msgspec.DecodeError, RecursionError):
        return SCHEMA
