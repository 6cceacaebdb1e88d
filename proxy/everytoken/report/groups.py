"""Usage and figures for each group of `report --by`."""

import time
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import msgspec
import polars as pl

from everytoken.report.figures import Figures, figures_by
from everytoken.report.keys import Key, joined
from everytoken.selection import spelt
from everytoken.store.billing import BILLED
from everytoken.store.run import Run
from everytoken.store.stats import Spread
from everytoken.store.unproven import Unproven, still_open
from everytoken.store.usage import Usage

_SUMMED = [*BILLED.columns, "untraced"]


class Group(Figures, kw_only=True):
    names: dict[str, str]  # by key; empty where its requests have none
    usage: Usage
    usage_is_whole: bool  # a loss of another tenant or time leaves it so
    untraced: int  # requests that are in `usage` alone, since their traces are gone


def _named(rows: pl.DataFrame, keys: Sequence[Key]) -> pl.DataFrame:
    return pl.DataFrame({f"key{place}": key.names(rows) for place, key in enumerate(keys)})


def _cut(billed: pl.DataFrame, key: Key) -> pl.DataFrame:
    """The totals whose requests may be of several groups."""
    totals = billed.filter(pl.col("untraced") > 0)
    if key.is_time:
        return totals.filter(key.names(totals) != key.names(totals.select(started_at="last_at")))
    return totals if key.name == "session" else totals.clear()


def _sums(billed: pl.DataFrame, keys: Sequence[Key], *, is_cut: bool) -> pl.DataFrame:
    names = _named(billed, keys)
    return (
        names.hstack(billed.select("started_at", *_SUMMED))
        .group_by(names.columns)
        .agg(pl.col(_SUMMED).sum(), pl.min("started_at"), is_cut=is_cut)
    )


def usage_by(billed: pl.DataFrame, keys: Sequence[Key]) -> pl.DataFrame:
    """The names are in `key0` and so on. In order of time if a key is one, and then of tokens.

    A total counts where its first request arrived. If its last is of another group, that has a row
    even with nothing else in it, and both are `is_cut`.
    """
    parts = [_sums(billed, keys, is_cut=False)]
    for key in (key for key in keys if key.is_time):
        cut = _cut(billed, key).with_columns(pl.col(_SUMMED) * 0)
        ends = cut, cut.with_columns(started_at="last_at")
        parts.append(_sums(pl.concat(ends), keys, is_cut=True))
    by = parts[0].columns[: len(keys)]
    grouped = pl.concat(parts).group_by(by)
    sums = grouped.agg(pl.col(_SUMMED).sum(), pl.min("started_at"), pl.any("is_cut"))
    times = [
        pl.min("started_at").over(name) for name, key in zip(by, keys, strict=True) if key.is_time
    ]
    tokens = pl.col("billed_prompt_tokens") + pl.col("billed_output_tokens")
    return sums.sort(*times, -tokens, pl.any_horizontal(pl.col(by) == ""), *by)


def _span(keys: Sequence[Key], names: Iterable[str]) -> tuple[float, float]:
    starts, ends = zip(*map(Key.span, keys, names), strict=True)
    return max(starts), min(ends)


def unproven_of(run: Run, keys: Sequence[Key], names: Iterable[str]) -> list[Unproven]:
    """Those of a group's time. An hour or a day that is over waits for its open requests."""
    since_s, until_s = _span(keys, names)
    is_waiting = run.ledger.open_since < until_s <= time.time()
    times = [*run.unproven, still_open(run.ledger)] if is_waiting else run.unproven
    return [each for each in times if each.touches(since_s, until_s)]


def _are_whole(run: Run, keys: Sequence[Key], names: pl.DataFrame) -> Iterator[bool]:
    """Whether no loss may be of each group's tenant and of its time."""
    lost_between = cache(run.ledger.lost_between)
    for row in names.iter_rows():
        own = list(zip(keys, row, strict=True))
        tenant = next((spelt(name or None) for key, name in own if key.name == "tenant"), None)
        lost = lost_between(*_span(keys, row))
        is_lossy = any(not tenant or loss.may_be_of(tenant) for loss in lost)
        yield not (is_lossy or unproven_of(run, keys, row))


def groups_of(run: Run, keys: Sequence[Key]) -> dict[str, Group]:
    """The run must have the keys' columns."""
    if run.billed is None or not keys:
        return {}
    sums, named = usage_by(run.billed, keys), _named(run.rows, keys)
    names = sums.select(named.columns)
    numbers = named.join(names.with_row_index(), named.columns, "left", maintain_order="left")
    figures = figures_by(run, numbers["index"], [Spread()] * len(sums))  # gaps go by tier alone
    usages = (Usage(*row) for row in sums.select(*BILLED.columns).rows())
    # A total of no session may hold requests of any.
    may_be_whole = run.is_whole and not any(len(_cut(run.billed, k)) for k in keys if not k.is_time)
    are_whole = pl.Series(_are_whole(run, keys, names), dtype=pl.Boolean) & ~sums["is_cut"]
    return {
        joined(own_names): Group(
            **msgspec.structs.asdict(own),
            names={key.name: name for key, name in zip(keys, own_names, strict=True)},
            usage=usage,
            usage_is_whole=may_be_whole and is_whole,
            untraced=untraced,
        )
        for own, own_names, usage, untraced, is_whole in zip(
            figures, names.rows(), usages, sums["untraced"], are_whole, strict=True
        )
    }


def doubts_of(billed: pl.DataFrame, key: Key) -> Iterator[str]:
    """Where its groups are not what they seem."""
    if (count := int(_cut(billed, key)["untraced"].sum())) and key.is_time:
        yield (
            f"this time zone's {key.name}s cut the hourly totals of {count:,} request(s), and a "
            "total counts where its first request arrived: for exact groups, set TZ=UTC"
        )
    elif count:
        yield (
            f"hourly totals keep no session, so the {count:,} request(s) whose traces are gone are "
            "under none"
        )
    elif not (key.names(billed) != "").any():
        option = {"labels": "--label", "tenant": "--tenant"}.get(key.column)
        how = f": `everytoken serve {option}` records it" if option else ""
        yield f"no request has a {key.name}{how}"
