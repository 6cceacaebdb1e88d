"""The keys of `report --by`, and the name of each request's group."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from math import inf
from typing import Any, NamedTuple

import polars as pl

from everytoken.errors import UserError

_SLOT_S = 900  # every time zone's hours begin at a multiple of this
_PLAIN = {"route": "endpoint"} | {name: name for name in ("tenant", "model", "session", "instance")}
_NAMES = "tenant, model, route, instance, session, hour, day or label:NAME"
_MOST_KEYS = 2


class Key(NamedTuple):
    name: str
    column: str
    of: Callable[[Any], str | None] | None = None  # the name that a value stands for

    @property
    def is_time(self) -> bool:
        return self.column == "started_at"

    def names(self, rows: pl.DataFrame) -> pl.Series:
        """Empty where a request has none."""
        values = rows[self.column]
        if self.is_time:
            values = values // _SLOT_S * _SLOT_S
        if self.of:
            known = values.drop_nulls().unique()
            names = pl.Series([self.of(value) for value in known], dtype=pl.String)
            values = values.replace_strict(known, names, default=None, return_dtype=pl.String)
        return values.cast(pl.String).fill_null("").alias(self.name)

    def span(self, name: str) -> tuple[float, float]:
        """Between which Unix times the requests of that name arrived."""
        length = timedelta(hours=1 if self.name == "hour" else 24)  # a day is on the local clock
        with suppress(OverflowError, OSError, ValueError):
            if self.is_time:
                start = datetime.fromisoformat(name)
                return start.timestamp(), (start + length).timestamp()
        return -inf, inf


def _local(unix_s: float, name: str) -> str | None:
    """An hour has its zone's offset, so that the two which share a name in autumn stay apart."""
    try:
        moment = datetime.fromtimestamp(unix_s).astimezone()
    except (OverflowError, OSError, ValueError):
        return None
    if name == "day":
        return moment.date().isoformat()
    return moment.replace(minute=0, second=0).isoformat(timespec="minutes")


def _key(name: str) -> Key:
    kind, _, label = name.partition(":")
    if kind == "label" and label:
        return Key(name, "labels", lambda labels: json.loads(labels).get(label))
    if name in ("hour", "day"):
        return Key(name, "started_at", lambda unix_s: _local(unix_s, name))
    if name not in _PLAIN:
        raise UserError(f"--by takes {_NAMES}, not {name!r}")
    return Key(name, _PLAIN[name])


def keys_of(names: Sequence[str]) -> list[Key]:
    if len(keys := list(map(_key, dict.fromkeys(names)))) > _MOST_KEYS:
        raise UserError(f"--by takes {_MOST_KEYS} keys at most: `export --format parquet` has all")
    return keys


def joined(names: Sequence[str]) -> str:
    """A group's key in the JSON. No two groups share one, whatever their names hold."""
    if len(names) > 1:
        names = [name.replace("\\", "\\\\").replace("|", "\\|") for name in names]
    return "|".join(names)
