"""Usage and figures for each group of `report --by`."""

from collections.abc import Iterator, Sequence

import msgspec
import polars as pl

from everytoken.report.figures import Figures, figures_by
from everytoken.report.keys import Key, joined
from everytoken.selection import spelt
from everytoken.store.billing import BILLED
from everytoken.store.run import Run
from everytoken.store.stats import Spread
from everytoken.store.usage import Usage


class Group(Figures, kw_only=True):
    names: dict[str, str]  # by key; empty where its requests have none
    usage: Usage
    usage_is_whole: bool  # another tenant's purge leaves it so
    untraced: int  # requests that are in `usage` alone, since their traces are gone


def _named(rows: pl.DataFrame, keys: Sequence[Key]) -> pl.DataFrame:
    return pl.DataFrame({f"key{place}": key.names(rows) for place, key in enumerate(keys)})


def usage_by(billed: pl.DataFrame, keys: Sequence[Key]) -> pl.DataFrame:
    """The names are in `key0` and so on. In order of time if a key is one, and then of tokens."""
    names = _named(billed, keys)
    by, summed = names.columns, [*BILLED.columns, "untraced"]
    sums = (
        names.hstack(billed.select("started_at", *summed))
        .group_by(by)
        .agg(pl.col(summed).sum(), pl.min("started_at"))
    )
    times = [
        pl.min("started_at").over(name) for name, key in zip(by, keys, strict=True) if key.is_time
    ]
    tokens = pl.col("billed_prompt_tokens") + pl.col("billed_output_tokens")
    return sums.sort(*times, -tokens, pl.any_horizontal(pl.col(by) == ""), *by)


def _tenant_of(keys: Sequence[Key], names: Sequence[str]) -> str | None:
    theirs = (name for key, name in zip(keys, names, strict=True) if key.name == "tenant")
    return next((spelt(name or None) for name in theirs), None)


def groups_of(run: Run, keys: Sequence[Key]) -> dict[str, Group]:
    """The run must have the keys' columns."""
    if run.billed is None or not keys:
        return {}
    sums, named = usage_by(run.billed, keys), _named(run.rows, keys)
    names = sums.select(named.columns)
    numbers = named.join(names.with_row_index(), named.columns, "left", maintain_order="left")
    figures = figures_by(run, numbers["index"], [Spread()] * len(sums))  # gaps go by tier alone
    usages = (Usage(*row) for row in sums.select(*BILLED.columns).rows())
    are_exact = not any(_misplaced(run.billed, key) for key in keys)
    return {
        joined(own_names): Group(
            **msgspec.structs.asdict(own),
            names={key.name: name for key, name in zip(keys, own_names, strict=True)},
            usage=usage,
            usage_is_whole=are_exact and run.has_whole_usage(_tenant_of(keys, own_names)),
            untraced=untraced,
        )
        for own, own_names, usage, untraced in zip(
            figures, names.rows(), usages, sums["untraced"], strict=True
        )
    }


def _misplaced(billed: pl.DataFrame, key: Key) -> int:
    """How many requests may be in the wrong group, since a total cannot be split."""
    totals = billed.filter(pl.col("untraced") > 0)
    if key.is_time:
        totals = totals.filter(key.names(totals) != key.names(totals.select(started_at="last_at")))
    return int(totals["untraced"].sum()) if key.is_time or key.name == "session" else 0


def doubts_of(billed: pl.DataFrame, key: Key) -> Iterator[str]:
    """Where its groups are not what they seem."""
    if (count := _misplaced(billed, key)) and key.is_time:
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
