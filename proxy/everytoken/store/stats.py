"""Exact percentiles, by NumPy's default (linear) rule."""

import msgspec
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

PERCENTILES = (50, 90, 95, 99)
# With fewer samples, a P99 is little more than the largest one.
ENOUGH_FOR_P99 = 100


class Spread(msgspec.Struct, kw_only=True):
    """A distribution in seconds. A bench summary lacks the figures that it was not asked for."""

    count: int | None = None
    mean: float | None = None
    p50: float | None = None
    p90: float | None = None
    p95: float | None = None
    p99: float | None = None
    max: float | None = None


class Tally:
    """Samples as distinct values with counts: gaps in whole microseconds repeat, so it is small."""

    def __init__(self) -> None:
        self.values: Floats = np.empty(0)
        self.counts: Ints = np.empty(0, np.int64)

    def add(self, values: Floats, counts: Ints | None = None) -> None:
        if counts is None:
            values, counts = np.unique(values, return_counts=True)
        if not len(values):
            return
        values = np.concatenate([self.values, values])
        counts = np.concatenate([self.counts, counts])
        order = np.argsort(values, kind="stable")  # linear for two sorted halves
        values = values[order]
        firsts = np.flatnonzero(np.diff(values, prepend=-np.inf))
        self.values, self.counts = values[firsts], np.add.reduceat(counts[order], firsts)

    def percentiles(self, percents: Floats) -> Floats:
        ends = np.cumsum(self.counts)
        ranks = percents / 100 * (ends[-1] - 1)
        below = self.values[np.searchsorted(ends, np.floor(ranks), side="right")]
        above = self.values[np.searchsorted(ends, np.ceil(ranks), side="right")]
        result: Floats = below + (above - below) * (ranks - np.floor(ranks))
        return result

    def spread(self) -> Spread:
        count = int(self.counts.sum())
        if not count:
            return Spread(count=0)
        p50, p90, p95, p99 = (float(p) for p in self.percentiles(np.array(PERCENTILES, float)))
        mean = float((self.values * self.counts).sum()) / count
        top = float(self.values[-1])
        return Spread(count=count, mean=mean, p50=p50, p90=p90, p95=p95, p99=p99, max=top)


def time_shares(starts_s: Floats, durations_s: Floats) -> Floats:
    """Each interval's part of the time that they cover: a moment is split among the open ones."""
    starts_s = starts_s - starts_s.min()
    edges_s = np.concatenate([starts_s, starts_s + durations_s])
    order = np.argsort(edges_s, kind="stable")
    open_after = np.cumsum(np.where(order < len(starts_s), 1, -1))[:-1]
    steps_s = np.diff(edges_s[order]) * (open_after > 0) / np.maximum(open_after, 1)
    reached_s = np.empty(len(edges_s))
    reached_s[order] = np.concatenate([[0.0], np.cumsum(steps_s)])
    shares_s: Floats = reached_s[len(starts_s) :] - reached_s[: len(starts_s)]
    return shares_s
