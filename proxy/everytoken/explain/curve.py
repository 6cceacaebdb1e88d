"""Step functions of time, which turn sums over overlapping intervals into look-ups."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

_ALL = slice(None)


class Curve:
    """`levels[i]` holds from `knots[i]` until the next knot. Outside the knots it is 0."""

    def __init__(self, knots: Floats, levels: Floats) -> None:
        self.knots = knots if len(knots) else np.zeros(1)
        self.levels = levels if len(knots) else np.zeros(1)

    @cached_property
    def _areas(self) -> Floats:
        areas = np.zeros(len(self.knots))  # in place, as there may be millions
        np.subtract(self.knots[1:], self.knots[:-1], out=areas[1:])
        areas[1:] *= self.levels[:-1]
        return np.cumsum(areas, out=areas)

    @classmethod
    def of(cls, starts: Floats, ends: Floats, weights: Floats | float = 1.0) -> "Curve":
        """At each time, the sum of the weights of the intervals that hold it."""
        rises = np.broadcast_to(weights, len(starts))
        times = np.append(starts, ends)
        order = np.argsort(times, kind="stable")
        times = times[order]
        levels = np.cumsum(np.append(rises, -rises)[order], dtype=float)
        levels[np.abs(levels) < 1e-7] = 0
        return cls(times, levels)

    @classmethod
    def combining(cls, formula: Callable[..., Floats], *curves: "Curve") -> "Curve":
        knots = np.concatenate([curve.knots for curve in curves])
        order = np.argsort(knots, kind="stable")  # which merges, as each curve's are in order
        knots = knots[order]
        lasts = np.flatnonzero(np.append(knots[1:] != knots[:-1], True))
        whose = np.repeat(np.arange(len(curves), dtype="i1"), [len(c.knots) for c in curves])[order]
        del order
        levels = (
            np.append(0.0, curve.levels)[np.cumsum(whose == number, dtype="i4")[lasts]]
            for number, curve in enumerate(curves)
        )
        return cls(knots[lasts], formula(*levels))

    def at(self, times: Floats) -> Floats:
        return np.append(0.0, self.levels)[np.searchsorted(self.knots, times, side="right")]

    def area_until(self, times: Floats) -> Floats:
        areas: Floats = np.interp(times, self.knots, self._areas)
        return areas

    def area(self, starts: Floats, ends: Floats, *, where: Bools | slice = _ALL) -> Floats:
        """It is 0 elsewhere, which spares those look-ups."""
        areas = np.zeros(np.shape(ends))
        areas[where] = np.maximum(0, self.area_until(ends[where]) - self.area_until(starts[where]))
        return areas

    def reaching(self, areas: Floats) -> Floats:
        """The inverse of `area_until`."""
        times: Floats = np.interp(areas, self._areas, self.knots)
        return times

    def mean(self, starts: Floats, ends: Floats, *, where: Bools | slice = _ALL) -> Floats:
        return ratio(self.area(starts, ends, where=where), ends - starts)

    def last_above_zero(self, times: Floats) -> Floats:
        """The latest moment, up to each time, at which the curve was above 0."""
        ends = np.append(self.knots[1:], self.knots[-1])
        held = (self.levels > 0) & (ends > self.knots)
        latest = np.append(-np.inf, np.maximum.accumulate(np.where(held, ends, -np.inf)))
        moments: Floats = np.minimum(times, latest[np.searchsorted(self.knots, times)])
        return moments


def ratio(above: Floats, below: Floats) -> Floats:
    """0 where `below` is 0."""
    quotients: Floats = np.divide(above, below, out=np.zeros(below.shape), where=below > 0)
    return quotients


def sum_by(keys: Ints, values: Floats, size: int) -> Floats:
    return np.bincount(keys, values, size).astype(np.float64)


def places_of(wanted: Ints, among: Ints) -> Ints:
    """Where each is, or -1."""
    if not len(wanted):
        return np.zeros(0, int)
    order = np.flatnonzero((among >= wanted.min()) & (among <= wanted.max()))  # often few of many
    if not len(order):
        return np.full(len(wanted), -1)
    order = order[np.argsort(among[order], kind="stable")]
    places = order[np.searchsorted(among[order], wanted).clip(max=len(order) - 1)]
    return np.where(among[places] == wanted, places, -1)


def pairs(firsts: Ints, ends: Ints) -> tuple[Ints, Ints]:
    """Each place, beside each number from its first to before its end."""
    counts = np.maximum(ends - firsts, 0)
    places = np.arange(len(counts)).repeat(counts)
    return places, np.arange(len(places)) + (firsts - counts.cumsum() + counts)[places]
