"""The table's columns. They follow from `Record`, so a new trace key is added there alone."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import polars as pl
from msgspec import inspect

from everytoken.meter.record import Record

Types = Mapping[str, pl.DataType]

_BATCH_ROWS = 2048  # so that they stay in the processor's cache
_PLAIN: dict[type, pl.DataType] = {
    inspect.StrType: pl.String(),
    inspect.LiteralType: pl.String(),
    inspect.IntType: pl.Int64(),
    inspect.FloatType: pl.Float64(),
    inspect.BoolType: pl.Boolean(),
}


def _plain_type(kind: inspect.Type) -> pl.DataType | None:
    kinds = kind.types if isinstance(kind, inspect.UnionType) else (kind,)
    return next(_PLAIN.get(type(one)) for one in kinds if not isinstance(one, inspect.NoneType))


_KEYS = {
    field.name: _plain_type(inspect.type_info(field.type))
    for field in msgspec.structs.fields(Record)
    if field.name not in ("schema", "choices")
}
# Null is unknown. A key that holds an object, such as `labels`, is JSON text.
COLUMNS: Types = {name: kind or pl.String() for name, kind in _KEYS.items()}


class Derive(NamedTuple):
    """More columns, for what only a whole record can tell, such as its chunks.

    `of` sees each record in the order of the rows. A record for which it raises a ValueError or
    an OverflowError gets no row, so only the last of several may keep state that is tied to a row.
    """

    columns: Types
    of: Callable[[Record], tuple[Any, ...]]


def _of_choices(record: Record) -> tuple[Any, ...]:
    if not (choices := record.choices):
        return None, None, None
    more_s = [choice.tpot_s for choice in choices[1:]] if len(choices) > 1 else None
    return choices[0].finish_reason, choices[0].tpot_s, more_s


# Those of the first choice, and the TPOT of any others.
CHOICES = Derive(
    {"finish_reason": pl.String(), "tpot_s": pl.Float64(), "more_tpots_s": pl.List(pl.Float64)},
    _of_choices,
)


@lru_cache(maxsize=256)  # most batches have the same empty columns
def _nulls(name: str, kind: pl.DataType, count: int) -> pl.Series:
    return pl.Series(name, dtype=kind).clear(count)


class Builder:
    """Records in, a frame out. Rows wait end to end, and become columns in batches."""

    def __init__(self, keys: Iterable[str] = COLUMNS, derive: Sequence[Derive] = ()) -> None:
        types = {key: COLUMNS[key] for key in ("id", "started_at", *keys)}
        self._objects = {key for key in types if _KEYS[key] is None}
        self._pick: Callable[[Record], tuple[Any, ...]] = attrgetter(*types)
        self._hooks = [one.of for one in derive]
        self._types = types | {name: kind for one in derive for name, kind in one.columns.items()}
        self._cells: list[Any] = []
        self._batch_cells = _BATCH_ROWS * len(self._types)
        self._frames: list[pl.DataFrame] = []

    def __len__(self) -> int:
        return len(self._cells) // len(self._types) + _BATCH_ROWS * len(self._frames)

    def add(self, record: Record) -> None:
        row = self._pick(record)
        for hook in self._hooks:
            row += hook(record)
        self._cells += row
        if len(self._cells) == self._batch_cells:
            self._flush()

    def _series(self, name: str, values: Sequence[Any]) -> pl.Series:
        if not values or (values[0] is None and values.count(None) == len(values)):
            return _nulls(name, self._types[name], len(values))
        if name in self._objects:
            values = [msgspec.json.encode(value).decode() if value else None for value in values]
        return pl.Series(name, values, self._types[name], strict=False)

    def _flush(self) -> None:
        columns = (self._cells[at :: len(self._types)] for at in range(len(self._types)))
        self._frames.append(pl.DataFrame(list(map(self._series, self._types, columns))))
        self._cells = []

    def take(self) -> pl.DataFrame:
        """The rows added since the last call."""
        self._flush()
        frames, self._frames = self._frames, []
        return pl.concat(frames, rechunk=True)


def frame_of(
    records: Iterable[Record], *, keys: Iterable[str] = COLUMNS, derive: Sequence[Derive] = ()
) -> pl.DataFrame:
    builder = Builder(keys, derive)
    for record in records:
        builder.add(record)
    return builder.take()
