"""The same group of requests in two runs, as arrays, so that thousands of groups stay quick."""

from functools import cached_property
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from everytoken.gate.changes import Change, Latencies, untested
from everytoken.gate.matching import key_of
from everytoken.gate.noise import FEWEST, Blocks
from everytoken.store.run import IS_OK, tier_column
from everytoken.store.stats import Floats

Rows = NDArray[np.void]
# `duration` is that of answers that are not streamed, and `gap` the longest within a stream.
Latency = Literal["ttft", "tpot", "duration", "gap"]
LATENCIES: dict[Latency, str] = {
    "ttft": "TTFT",
    "tpot": "TPOT",
    "duration": "Unstreamed duration",
    "gap": "Longest gap",
}
MARK = "mark_"  # how the name of a column begins that is 1, 0, or -1 if unknown

_PAIRED = 0.9


def numbers(rows: pl.DataFrame) -> Rows:
    """Of matched rows. An unknown time or count is NaN, and a text is its key."""
    return rows.select(
        *("prompt", "pair", "unit", "size", "started_at", "stream", "output_tokens"),
        *("duration_s", "ttft_s", "tpot_s", "gap_s"),
        pl.col("prompt_tokens").cast(pl.Float64),
        pl.selectors.starts_with(MARK).cast(pl.Int8).fill_null(-1),
        *(key_of(name).alias(name) for name in ("model", "route", "finish_reason", "tools")),
        first_tool=key_of(pl.col("tools").str.split(" + ").list.first()),
        ok=IS_OK,
        is_timed=IS_OK & pl.col("unlike").is_null(),
        status=pl.col("status").fill_null(0),
        cause=key_of(pl.concat_str("outcome", "error", "status", ignore_nulls=True)),
        tier=key_of(tier_column()),
        place=pl.int_range(pl.len()),
    ).to_numpy(structured=True)


def _timed(rows: Rows, name: Latency) -> Rows:
    has_it = ~rows["stream"] if name == "duration" else rows[f"{name}_s"] >= 0
    timed: Rows = rows[rows["is_timed"] & has_it]
    return timed


def paired(before: Rows, after: Rows) -> tuple[Rows, Rows]:
    """The pairs among these, side by side, in the baseline's order."""
    before, after = before[before["pair"] > 0], after[after["pair"] > 0]
    _, left, right = np.intersect1d(
        before["pair"], after["pair"], assume_unique=True, return_indices=True
    )
    return before[left], after[right]


class Sides:
    def __init__(self, before: Rows, after: Rows) -> None:
        self.rows = before, after
        self._timed: dict[Latency, tuple[Rows, Rows]] = {}
        self._latencies: dict[Latency, Latencies | None] = {}
        self._changes: dict[tuple[Latency, int], Change] = {}

    @cached_property
    def detailed(self) -> bool:
        """False if a row has no time of its own, as with a benchmark's sums."""
        return not any(np.isnan(rows["duration_s"]).any() for rows in self.rows)

    @cached_property
    def pairs(self) -> tuple[Rows, Rows]:
        return paired(*self.rows)

    @property
    def is_paired(self) -> bool:
        """Whether nearly all of the candidate's requests have their partner here."""
        return len(self.pairs[0]) >= max(_PAIRED * len(self.rows[1]), 1)

    @cached_property
    def completed_rows(self) -> tuple[Rows, Rows]:
        before, after = self.rows
        return before[before["ok"]], after[after["ok"]]

    @cached_property
    def answered_pairs(self) -> tuple[Rows, Rows]:
        before, after = self.pairs
        both = before["ok"] & after["ok"]
        return before[both], after[both]

    def timed(self, name: Latency) -> tuple[Rows, Rows]:
        if name not in self._timed:
            self._timed[name] = _timed(self.rows[0], name), _timed(self.rows[1], name)
        return self._timed[name]

    def samples(self, name: Latency) -> tuple[Floats, Floats]:
        before, after = self.timed(name)
        return before[f"{name}_s"], after[f"{name}_s"]

    def latencies(self, name: Latency) -> Latencies | None:
        """None if there are too few samples to tell noise."""
        if name not in self._latencies:
            before, after = self.timed(name)
            self._latencies[name] = None
            if min(len(before), len(after)) >= FEWEST:
                blocks = Blocks(before["unit"], after["unit"])
                self._latencies[name] = Latencies(blocks, self.samples(name))
        return self._latencies[name]

    def percentiles(self, name: Latency, percent: int) -> tuple[float | None, float | None]:
        old, new = (
            float(np.percentile(side, percent)) if len(side) else None
            for side in self.samples(name)
        )
        return old, new

    def latency_change(self, name: Latency, percent: int) -> Change:
        if (name, percent) not in self._changes:
            latencies = self.latencies(name)
            self._changes[name, percent] = (
                latencies.change(percent)
                if latencies
                else untested(*self.percentiles(name, percent))
            )
        return self._changes[name, percent]
