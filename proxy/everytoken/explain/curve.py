"""Step functions of time, which turn sums over overlapping intervals into look-ups."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]


class Curve:
    """`levels[i]` holds from `knots[i]` until the next knot. Outside the knots it is 0."""

    def __init__(self, knots: Floats, levels: Floats) -> None:
        self.knots = knots if len(knots) else np.zeros(1)
        self.levels = levels if len(knots) else np.zeros(1)
        self._areas = np.append(0.0, np.cumsum(self.levels[:-1] * np.diff(self.knots)))

    @classmethod
    def of(cls, starts: Floats, ends: Floats, weights: Floats | float = 1.0) -> "Curve":
        """At each time, the sum of the weights of the intervals that hold it."""
        rises = np.broadcast_to(weights, len(starts))
        times = np.append(starts, ends)
        order = np.argsort(times, kind="stable")
        levels = np.cumsum(np.append(rises, -rises)[order])
        return cls(times[order], np.where(np.abs(levels) < 1e-7, 0.0, levels))

    @classmethod
    def combining(cls, formula: Callable[..., Floats], *curves: "Curve") -> "Curve":
        knots = np.sort(np.concatenate([curve.knots for curve in curves]), kind="stable")
        return cls(knots, formula(*(curve.at(knots) for curve in curves)))

    def at(self, times: Floats) -> Floats:
        return np.append(0.0, self.levels)[np.searchsorted(self.knots, times, side="right")]

    def area_until(self, times: Floats) -> Floats:
        areas: Floats = np.interp(times, self.knots, self._areas)
        return areas

    def area(self, starts: Floats, ends: Floats) -> Floats:
        areas: Floats = np.maximum(0.0, self.area_until(ends) - self.area_until(starts))
        return areas

    def last_above_zero(self, times: Floats) -> Floats:
        """The latest moment, up to each time, at which the curve was above 0."""
        ends = np.append(self.knots[1:], self.knots[-1])
        held = (self.levels > 0) & (ends > self.knots)
        latest = np.append(-np.inf, np.maximum.accumulate(np.where(held, ends, -np.inf)))
        moments: Floats = np.minimum(times, latest[np.searchsorted(self.knots, times)])
        return moments


def ratio(above: Floats, below: Floats) -> Floats:
    """0 where `below` is 0."""
    quotients: Floats = np.divide(above, below, out=np.zeros(len(below)), where=below > 0)
    return quotients


def sum_by(keys: Ints, values: Floats, size: int) -> Floats:
    return np.bincount(keys, values, size).astype(np.float64)


def places_of(wanted: Ints, among: Ints) -> Ints:
    """Where each is, or -1."""
    if not len(among):
        return np.full(len(wanted), -1)
    order = np.argsort(among, kind="stable")
    places = order[np.searchsorted(among, wanted, sorter=order).clip(max=len(among) - 1)]
    return np.where(among[places] == wanted, places, -1)


def pairs(firsts: Ints, ends: Ints) -> tuple[Ints, Ints]:
    """Each place, beside each number from its first to before its end."""
    counts = np.maximum(ends - firsts, 0)
    places = np.arange(len(counts)).repeat(counts)
    return places, np.arange(len(places)) + (firsts - counts.cumsum() + counts)[places]


class Keyed(NamedTuple):
    start: Floats
    end: Floats
    key: Floats


def overlaps(spans: Keyed, *, lower: Keyed, weights: Floats) -> Floats:
    """For each span, the weighted sum of its overlaps with those of `lower` whose keys are lower.

    There may be too many pairs to list. Two ranks first differ in one bit, so it takes a pass for
    each bit, in which those that agree in the bits before lie together, in order of time.
    """
    size = len(spans.key)
    times = np.concatenate([spans.start, lower.start, spans.end, lower.end])
    order, half = np.argsort(times, kind="stable"), len(times) // 2
    ranks = np.searchsorted(np.unique(lower.key), np.append(spans.key, lower.key))
    ranks, times = np.tile(ranks, 2)[order], times[order]
    rises = np.concatenate([np.zeros(size), weights, np.zeros(size), -weights])[order]
    # Nothing overlaps across a moment when none is open, so ranks begin anew, and have fewer bits.
    firsts = np.flatnonzero(np.append(0, np.cumsum(np.where(order < half, 1, -1))[:-1]) == 0)
    ranks -= np.repeat(np.minimum.reduceat(ranks, firsts), np.diff(firsts, append=len(ranks)))
    areas: Floats = np.zeros(len(times))
    for bit in reversed(range(int(ranks.max()).bit_length())):
        is_high = (ranks & (1 << bit)) > 0
        areas[1:] += np.cumsum(np.cumsum(rises * ~is_high)[:-1] * np.diff(times)) * is_high[1:]
        parted = np.argsort(is_high, kind="stable")
        order, ranks = order[parted], ranks[parted]
        times, rises, areas = times[parted], rises[parted], areas[parted]
    areas[order] = areas.copy()
    sums: Floats = (areas[half : half + size] - areas[:size]).clip(0)
    return sums
