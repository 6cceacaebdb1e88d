"""A run as a load: the table of its generations, from traces or from `vllm bench serve`."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import numpy as np
import polars as pl
from numpy.typing import NDArray

from everytoken.meter import formulas
from everytoken.meter.record import Outcome
from everytoken.store.answers import Answer
from everytoken.store.ledger import Ledger
from everytoken.store.stats import Spread, Tally
from everytoken.store.unproven import Unproven

# A bench result says only that a request failed, not how.
OUTCOMES: tuple[str, ...] = (*get_args(Outcome), "failed")
# How the ids of `everytoken accuracy`'s requests begin. In a trace, they are no part of the load.
ACCURACY_ID_PREFIX = "everytoken-accuracy-"
IS_OK = pl.col("outcome") == "ok"

# A run's rows have these beside the table's columns.
RUN_COLUMNS: dict[str, pl.DataType] = {
    "size": pl.Float64(),  # the prompt length that decides the tier
    "met_slo": pl.Boolean(),  # null if it is not judged
}
# And these, which are null in the rows of traces.
BENCH_COLUMNS: dict[str, pl.DataType] = {
    "result": pl.Int32(),  # its result's place in `Run.summaries`
    "is_summary": pl.Boolean(),  # its result has only sums, which its rows share, and no times
    "busy_s": pl.Float64(),  # its share of the benchmark's duration
    "load": pl.Categorical(),  # the concurrency and the rate that were asked for
    "is_paced": pl.Boolean(),  # whether requests came at a set rate
}

Tiers = Mapping[str, tuple[float, float]]  # by name: prompt tokens at least, and less than


def _tier_ranges() -> dict[str, tuple[float, float]]:
    starts = [int(name.split("-")[0].rstrip("K+")) * 1024 for name in formulas.TIERS]
    return dict(zip(formulas.TIERS, zip(starts, [*starts[1:], math.inf], strict=True), strict=True))


TIER_RANGES = _tier_ranges()


def tier_holding(size: float | None, tiers: Tiers) -> str | None:
    for name, (low, high) in tiers.items():
        if size is not None and low <= size < high:
            return name
    return None


def tier_name(size: float | None, tiers: Tiers = TIER_RANGES) -> str:
    """Of `tiers` if one holds this prompt length, and else of the standard ones."""
    return tier_holding(size, tiers) or formulas.tier_of(size)


def _is_within(low: float, high: float) -> pl.Expr:
    return pl.col("size").is_between(low, high, closed="left")


def tier_column(tiers: Tiers = TIER_RANGES) -> pl.Expr:
    """`tier_name` of each row."""
    ranges = [*tiers.items(), *TIER_RANGES.items()]
    names = (pl.when(_is_within(*edges)).then(pl.lit(name)) for name, edges in ranges)
    return pl.coalesce(*names, pl.lit(formulas.UNKNOWN))


def samples(rows: pl.DataFrame, name: str, *keys: str) -> pl.DataFrame:
    """A latency of the completed requests, beside `keys`. Each choice has a TPOT of its own."""
    values = rows.select(*keys, name).filter(is_ok := rows["outcome"] == "ok")
    if name == "tpot_s":
        more = rows.select(*keys, tpot_s="more_tpots_s").filter(is_ok).drop_nulls()
        values = pl.concat([values, more.explode(name)])
    return values.drop_nulls()


class Slo(NamedTuple):
    """The limits that a request must meet to count as goodput."""

    ttft_s: float | None = None
    tpot_s: float | None = None


@dataclass(frozen=True)
class Replay:
    """What a replay's traces say of it."""

    load: str  # "recorded", "speed=2" or "concurrency=8"
    is_greedy: bool
    is_of_shapes: bool
    scale: str  # of its lengths to the recorded ones


@dataclass(frozen=True)
class Run:
    name: str  # the files or folders, as they were given
    source: Literal["traces", "bench"]
    rows: pl.DataFrame
    gaps: dict[str, Tally] = field(default_factory=dict)  # inter-token latencies, by tier
    summaries: list[dict[str, Spread]] = field(default_factory=list)  # bench results' own figures
    files: list[Path] = field(default_factory=list)
    answers: dict[int, Answer] = field(default_factory=dict)
    billed: pl.DataFrame | None = None  # the usage of every request, also of those with no row
    step_files: list[Path] = field(default_factory=list)
    # Given the tags of the stays that were read, it warns of traces whose steps are missing.
    missing_steps: Callable[[NDArray[np.int64]], list[str]] = lambda _: []
    ledger: Ledger = field(default_factory=Ledger)
    is_whole: bool = True  # as in `Table`
    unproven: list[Unproven] = field(default_factory=list)
    dates: tuple[str, str] | None = None  # of the first request and the last
    selection: str | None = None  # which requests were chosen, if not all
    replay: Replay | None = None
    models: list[str] = field(default_factory=list)
    slo: Slo = field(default_factory=Slo)
    skipped: int = 0
    warnings: list[str] = field(default_factory=list)

    @cached_property
    def detailed(self) -> bool:
        """Whether every row has its own times."""
        return not self.rows["is_summary"].any()

    @cached_property
    def completed(self) -> pl.DataFrame:
        return self.rows.filter(IS_OK)

    @property
    def causes(self) -> Counter[str]:
        """Why requests failed."""
        causes: Counter[str] = Counter()
        failed = self.rows.select("outcome", "error", "status").filter(~IS_OK)
        kinds = failed.group_by(pl.all(), maintain_order=True).len()
        for outcome, error, status, count in kinds.iter_rows():
            refusal = f"HTTP {status}" if status and status >= 400 else None
            details = ", ".join(filter(None, (error, refusal)))
            if outcome != "failed":
                causes[f"{outcome} ({details})" if details else outcome] += count
            elif details:
                causes[details] += count
        return causes

    def pooled_gaps(self) -> Tally:
        pooled = Tally()
        for tally in self.gaps.values():
            pooled.add(tally.values, tally.counts)
        return pooled

    def within(self, *ranges: tuple[float, float]) -> "Run":
        """The requests whose tier is in one of the ranges; with no range, those without a tier."""
        holds = [_is_within(*edges) for edges in ranges] or [pl.col("size").is_null()]
        tiers = [
            name
            for name, (start, _) in TIER_RANGES.items()
            if any(low <= start < high for low, high in ranges)
        ]
        kept = tiers if ranges else [formulas.UNKNOWN]
        gaps = {name: tally for name, tally in self.gaps.items() if name in kept}
        return replace(self, rows=self.rows.filter(pl.any_horizontal(holds)), gaps=gaps)
