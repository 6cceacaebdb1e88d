"""A long run's usage and latencies, hour by hour or day by day."""

from dataclasses import dataclass
from datetime import datetime

import numpy as np
import polars as pl

from everytoken.report.groups import Group, groups_of, usage_by
from everytoken.report.keys import Key, keys_of
from everytoken.store.run import Run
from everytoken.store.stats import Floats
from everytoken.store.usage import HOUR_S

_SHORTEST_S = 4 * HOUR_S
_LONGEST_BY_HOUR_S = 8 * 24 * HOUR_S
_LONGEST_S = 20 * 365 * 24 * HOUR_S  # past this, some clock was wrong
_MOST_LINES = 5


@dataclass(frozen=True)
class Trend:
    unit: str  # hour or day
    starts: list[datetime]  # of each from the first to the last, idle ones too
    periods: list[Group | None]
    # By a count of `Usage`, and then by name: those of the key with the most tokens.
    leaders: dict[str, dict[str, Floats]]


def _leaders(
    billed: pl.DataFrame, time: Key, key: Key, periods: list[str]
) -> dict[str, dict[str, Floats]]:
    names = usage_by(billed, [key])["key0"].head(_MOST_LINES)
    sums, places = usage_by(billed, [time, key]), {name: at for at, name in enumerate(periods)}
    lines: dict[str, dict[str, Floats]] = {
        count: {name: np.zeros(len(periods)) for name in names}
        for count in ("requests", "prompt_tokens", "output_tokens", "engine_s")
    }
    for row in sums.filter(pl.col("key1").is_in(names.to_list())).iter_rows(named=True):
        for count, by_name in lines.items():
            by_name[row["key1"]][places[row["key0"]]] = row[f"billed_{count}"]
    return lines


def trend_of(run: Run, key: Key | None) -> Trend | None:
    """None for a run of a few hours or less, and for one that has no clock."""
    if run.billed is None or run.billed.is_empty():
        return None
    latest = pl.max_horizontal(pl.max("started_at"), pl.max("last_at"))
    first_at, last_at = run.billed.select(a=pl.min("started_at"), b=latest).row(0)
    if not _SHORTEST_S <= last_at - first_at <= _LONGEST_S:
        return None
    [time] = keys_of(["hour" if last_at - first_at <= _LONGEST_BY_HOUR_S else "day"])
    moments = np.append(np.arange(first_at, last_at, HOUR_S), last_at)
    names = time.names(pl.DataFrame({"started_at": moments})).unique(maintain_order=True).to_list()
    groups = groups_of(run, [time])
    if "" in names or groups.keys() - names:  # beyond the calendar, or a zone's odd shift
        return None
    return Trend(
        unit=time.name,
        starts=[datetime.fromisoformat(name).astimezone() for name in names],
        periods=[groups.get(name) for name in names],
        leaders=_leaders(run.billed, time, key, names) if key else {},
    )
