"""A run's figures, by tier and in all."""

from collections.abc import Sequence
from typing import Any

import msgspec
import polars as pl

from everytoken.meter.formulas import UNKNOWN
from everytoken.store.run import IS_OK, OUTCOMES, TIER_RANGES, Run, samples, tier_column
from everytoken.store.stats import ENOUGH_FOR_P99, PERCENTILES, Spread

_LATENCIES = ("ttft_s", "first_answer_s", "tpot_s", "duration_s")


class Goodput(msgspec.Struct, kw_only=True):
    met: int
    missed: int
    unjudged: int  # given up by their clients in time, refused as mistaken, or without a limit
    requests_per_s: float
    tokens_per_s: float


class Figures(msgspec.Struct, kw_only=True):
    """Token counts and latencies are those of completed requests."""

    requests: int
    completed: int
    outcomes: dict[str, int]
    prompt_tokens: int
    output_tokens: int
    busy_s: float
    requests_per_s: float
    tokens_per_s: float
    concurrency: float | None  # the mean number of open requests while any was open
    goodput: Goodput | None
    ttft_s: Spread
    first_answer_s: Spread
    tpot_s: Spread
    itl_s: Spread
    duration_s: Spread

    @property
    def completion(self) -> float:
        return self.completed / self.requests if self.requests else 0.0

    @property
    def timed(self) -> int:
        """The samples behind its thinnest P99."""
        counts = (self.ttft_s.count, self.tpot_s.count, self.completed)
        return min((count for count in counts if count), default=0)


def _worst(summaries: list[dict[str, Spread]], name: str) -> Spread:
    """Summaries cannot be pooled. The largest of their figures bounds the pooled one."""
    worst = {}
    for figure in Spread.__struct_fields__:
        values: list[Any] = [getattr(summary.get(name), figure, None) for summary in summaries]
        worst[figure] = None if None in values else max(values, default=None)
    return Spread(**worst)


def _sums() -> dict[str, pl.Expr]:
    """Of rows in order of arrival."""
    start_s = pl.col("started_at") - pl.col("started_at").first()
    reach_s = (start_s + pl.col("duration_s")).cum_max()
    covered_s = reach_s.last() - (start_s - reach_s.shift()).clip(0).sum()
    met, is_timed = pl.col("met_slo"), pl.col("busy_s").is_null().all()
    return {
        **{outcome: (pl.col("outcome") == outcome).sum() for outcome in OUTCOMES},
        **{name: pl.col(name).filter(IS_OK).sum() for name in ("prompt_tokens", "output_tokens")},
        "busy_s": pl.when(is_timed).then(covered_s).otherwise(pl.sum("busy_s")),
        "open_s": pl.sum("duration_s"),
        "met": met.sum(),
        "missed": (~met).sum(),
        "met_tokens": pl.col("output_tokens").filter(met).sum(),
        "is_summary": pl.col("is_summary").any(),
        "results": pl.col("result").filter(IS_OK).drop_nulls().unique(),
    }


_SUMS = _sums()
_SUMMED = sorted({name for sum_ in _SUMS.values() for name in sum_.meta.root_names()})


def _spreads(rows: pl.DataFrame, name: str) -> dict[int, Spread]:
    value = pl.col(name)
    figures = (
        samples(rows, name, "group")
        .group_by("group")
        .agg(
            count=pl.len(),
            mean=value.mean(),
            **{f"p{percent}": value.quantile(percent / 100, "linear") for percent in PERCENTILES},
            max=value.max(),
        )
    )
    return {row.pop("group"): Spread(**row) for row in figures.iter_rows(named=True)}


def _figures(run: Run, sums: dict[str, Any], latencies: dict[str, Spread]) -> Figures:
    outcomes = {outcome: sums[outcome] for outcome in OUTCOMES if sums[outcome]}
    requests, is_timed = sum(outcomes.values()), not sums["is_summary"]

    def rate(amount: float) -> float:
        return float(amount / sums["busy_s"]) if sums["busy_s"] else 0.0

    goodput = Goodput(
        met=sums["met"],
        missed=sums["missed"],
        unjudged=requests - sums["met"] - sums["missed"],
        requests_per_s=rate(sums["met"]),
        tokens_per_s=rate(sums["met_tokens"]),
    )
    if not is_timed:
        summaries = [run.summaries[result] for result in sums["results"]]
        latencies = {name: _worst(summaries, name) for name in latencies}
    return Figures(
        requests=requests,
        completed=sums["ok"],
        outcomes=outcomes,
        prompt_tokens=sums["prompt_tokens"],
        output_tokens=sums["output_tokens"],
        busy_s=float(sums["busy_s"]),
        requests_per_s=rate(sums["ok"]),
        tokens_per_s=rate(sums["output_tokens"]),
        concurrency=rate(sums["open_s"]) if is_timed else None,
        goodput=goodput if is_timed else None,
        **latencies,
    )


def figures_by(run: Run, groups: pl.Expr | pl.Series, itls: Sequence[Spread]) -> list[Figures]:
    """`groups` numbers each row's group. Gaps are in no column, so `itls` has each group's."""
    rows = run.rows.select(*{*_SUMMED, *_LATENCIES, "more_tpots_s"}, group=groups)
    spreads = {name: _spreads(rows, name) for name in _LATENCIES}
    ordered = rows.select("group", *_SUMMED).sort("started_at")
    found = ordered.group_by("group").agg(**_SUMS).rows_by_key("group", named=True, unique=True)
    nothing, none = dict.fromkeys(_SUMS, 0), Spread(count=0)
    return [
        _figures(
            run,
            found.get(group, nothing),
            {"itl_s": itl_s, **{name: spreads[name].get(group, none) for name in _LATENCIES}},
        )
        for group, itl_s in enumerate(itls)
    ]


def figures_of(run: Run) -> Figures:
    return figures_by(run, pl.lit(0), [run.pooled_gaps().spread()])[0]


def tier_figures(run: Run) -> dict[str, Figures]:
    names = [*TIER_RANGES, UNKNOWN]
    itls = [run.gaps[name].spread() if name in run.gaps else Spread(count=0) for name in names]
    figures = figures_by(run, tier_column().cast(pl.Enum(names)).to_physical(), itls)
    return {name: tier for name, tier in zip(names, figures, strict=True) if tier.requests}


def by_tier(run: Run) -> dict[str, Run]:
    """The tiers that have a request, shortest first."""
    parts = {name: run.within(edges) for name, edges in TIER_RANGES.items()}
    parts[UNKNOWN] = run.within()
    return {name: part for name, part in parts.items() if len(part.rows)}


def few_for_p99(samples: dict[str, int]) -> list[str]:
    """The warning, if any tier has some timed requests and too few."""
    few = [f"{name} ({count})" for name, count in samples.items() if 0 < count < ENOUGH_FOR_P99]
    why = f"under {ENOUGH_FOR_P99}, it is close to the slowest one"
    return [f"too few requests for a P99 in {', '.join(few)}: {why}"] if few else []
