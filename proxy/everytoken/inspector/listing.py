"""The requests that match a view: a page of them, and figures over them all."""

from math import ceil, log10
from typing import Any

import polars as pl

from everytoken.inspector.questions import Asked, ids_meant
from everytoken.meter.formulas import TIERS, UNKNOWN

PAGE_ROWS = 200
_BINS = 150  # at most
_LEAST_SPAN_S = 0.01
_MOST_TENANTS = 1000

_SEARCHED = ("id", "outcome", "tier", "endpoint", "model", "tenant", "session", "error")
_LISTED = (
    *("id", "started_at", "outcome", "error", "status", "tenant", "endpoint"),
    *("prompt_tokens", "output_tokens", "ttft_s", "duration_s"),
)
KEYS = (*_SEARCHED, *_LISTED, "stream")

_ARRIVED = pl.col("started_at")
_IS_OPEN = pl.col("outcome").is_null()
_IS_OK = pl.col("outcome").eq_missing("ok")
_HAS_FAILED = ~_IS_OPEN & ~_IS_OK
_WORST_TPOT = pl.max_horizontal("tpot_s", pl.col("more_tpots_s").list.max())
_ORDERS = {
    "newest": [_IS_OPEN, _ARRIVED],
    "duration": [pl.col("duration_s"), _ARRIVED],
    # A stream that got no token waited for all of its life.
    "ttft": [pl.coalesce("ttft_s", pl.when("stream").then("duration_s")), _ARRIVED],
    "tpot": [_WORST_TPOT, _ARRIVED],
}


def _has_words(search: str) -> pl.Expr:
    found = pl.lit(True)
    for word in search.split():
        anywhere = pl.col(_SEARCHED).str.contains_any([word], ascii_case_insensitive=True)
        found &= pl.any_horizontal(anywhere.fill_null(False)) | pl.col("id").is_in(ids_meant(word))
    return found


def matches(asked: Asked) -> pl.Expr:
    """Every filter but the period."""
    found = _ARRIVED.is_not_null() & _has_words(asked.search)
    if asked.tenant:
        found &= pl.col("tenant").eq_missing(asked.tenant)
    if asked.outcome:
        named = pl.col("outcome").eq_missing(asked.outcome)
        found &= {"open": _IS_OPEN, "not ok": _HAS_FAILED}.get(asked.outcome, named)
    return found


def extent(table: pl.DataFrame) -> tuple[float, float] | None:
    """From the first arrival to the last end."""
    first, last = table.select(_ARRIVED.min(), end=(_ARRIVED + pl.col("duration_s")).max()).row(0)
    return None if first is None else (first, last)


def span_of(held: tuple[float, float] | None, asked: Asked) -> tuple[float, float]:
    """The stretch of time that the chart shows."""
    first, last = held or (0.0, 0.0)
    since = min(first, asked.period[1]) if asked.since is None else asked.since
    return since, max(last if asked.until is None else asked.until, since + _LEAST_SPAN_S)


def _figures(rows: pl.DataFrame, group: pl.Expr) -> list[dict[str, Any]]:
    """As in `everytoken report`: those that ended `ok` give samples, each choice a TPOT."""

    def percentiles(name: str) -> pl.Expr:
        samples = pl.col(name).filter(_IS_OK)
        return pl.concat_list(samples.quantile(each, "linear") for each in (0.5, 0.99)).alias(name)

    rows = rows.select(
        "outcome", "ttft_s", "duration_s", "tpot_s", "more_tpots_s", group.alias("group")
    )
    more = rows.filter(pl.col("more_tpots_s").is_not_null()).explode("more_tpots_s")
    tpots = pl.concat(
        [
            rows.select("group", "outcome", "tpot_s"),
            more.select("group", "outcome", tpot_s="more_tpots_s"),
        ]
    )
    figures = rows.group_by("group").agg(
        percentiles("ttft_s"),
        percentiles("duration_s"),
        ok=_IS_OK.sum(),
        failed=_HAS_FAILED.sum(),
        open=_IS_OPEN.sum(),
    )
    paces = tpots.group_by("group").agg(percentiles("tpot_s"))
    return figures.join(paces, on="group").sort("group").to_dicts()


def _tiers(rows: pl.DataFrame) -> list[dict[str, Any]]:
    ended = rows.filter(~_IS_OPEN)
    places = {name: place for place, name in enumerate([*TIERS, UNKNOWN])}
    tiers = _figures(ended, pl.col("tier"))
    tiers.sort(key=lambda tier: places.get(tier["group"], len(places)))
    return tiers if len(tiers) < 2 else [*tiers, *_figures(ended, pl.lit("All"))]


def _bin_s(span_s: float) -> float:
    """A round length, so that bins keep their edges as time goes on."""
    least_s = span_s / _BINS
    clock_s = (30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 14_400, 21_600, 43_200)
    if least_s > 20:
        return next((each for each in clock_s if each >= least_s), ceil(least_s / 86_400) * 86_400)
    power = 10.0 ** ceil(log10(least_s))
    return next(each for each in (power / 5, power / 2, power) if each >= least_s)


def listing(table: pl.DataFrame, asked: Asked) -> dict[str, Any]:
    """`table` has `KEYS`. A request is in the period in which it arrived, as with `--since`."""
    rows = table.filter(matches(asked), _ARRIVED.is_between(*asked.period, closed="left"))
    skip = min(asked.skip, max(0, len(rows) - 1) // PAGE_ROWS * PAGE_ROWS)
    order = pl.arg_sort_by(_ORDERS[asked.order], descending=True, nulls_last=True)
    page = rows[rows.select(order.slice(skip, PAGE_ROWS)).to_series()]
    held = extent(table)
    since, until = span_of(held, asked)
    bin_s = _bin_s(until - since)
    tenants = table["tenant"].drop_nulls().value_counts(sort=True)["tenant"]
    is_lost = asked.search.strip() and rows.is_empty()
    return {
        "held": held,
        "held_count": len(table),
        "span": (since, until),
        "matching": len(rows),
        "elsewhere": len(table.filter(_has_words(asked.search))) if is_lost else 0,
        "skip": skip,
        "page_rows": PAGE_ROWS,
        "rows": page.select(*_LISTED, tpot_s=_WORST_TPOT).to_dicts(),
        "tenants": tenants.head(_MOST_TENANTS).to_list(),
        "tiers": _tiers(rows),
        "bin_s": bin_s,
        "bins": _figures(rows, (_ARRIVED / bin_s).floor() * bin_s),
        "has_unstreamed": not rows["stream"].all(),
    }
