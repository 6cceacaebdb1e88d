"""How far a difference between two runs can stray by chance.

A difference of means is a sum with a term for each request. Requests that are neighbours in time
share a batch, a queue or a slow spell, so their terms are not independent. The sum's variance is
therefore read from the slowest cosine waves of the terms, in order of arrival: they vary as the sum
itself would from run to run. Nobody knows how long the service's memory is, so each of a range of
memories is weighed by how well it explains those waves.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from everytoken.store.stats import Floats, Ints

FEWEST = 8  # samples on each side, for any statement about noise

_SLOTS, _WAVES = 512, 100
_SHUFFLED = 0.02  # how far paired requests lie apart, as a share of the run, if orders differ
# A run's slowest waves, over what independent requests would give: up to this it is steady...
_SLOW_WAVES, _STEADY, _ERRATIC = 12, 2.0, 6.0  # ...and past that it changed as it went.

# A memory multiplies the variance of wave j by 1 + gain / (1 + (j / knee)^2). The first is none.
_GAINS = (-0.99, -0.95, -0.8, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1e3, 1e4, 1e5)
_KNEES = (0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0)
_MEMORIES = np.array([(0.0, 1.0), *((gain, knee) for gain in _GAINS for knee in _KNEES)])
_LOG_PRIOR = np.log([len(_MEMORIES) - 1.0] + [1.0] * (len(_MEMORIES) - 1))


@lru_cache(maxsize=8)
def _cosines(slots: int) -> Floats:
    waves = np.arange(1, min(slots, _WAVES + 1))[:, None]
    cosines: Floats = math.sqrt(2) * np.cos(np.pi * waves * (np.arange(slots) + 0.5) / slots)
    return cosines


@lru_cache(maxsize=_WAVES)
def _memories(waves: int) -> tuple[Floats, Floats]:
    """By memory: what turns each wave's power into the sum's variance, and its log weight."""
    gains, knees = _MEMORIES[:, :1], _MEMORIES[:, 1:]
    factors = (1 + gains) / (1 + gains / (1 + (np.arange(1, waves + 1) / knees) ** 2))
    return factors / waves, _LOG_PRIOR + np.log(factors).sum(axis=1) / 2


class Noise(NamedTuple):
    """The distribution of a sum's error: a mixture of Student's t."""

    scales: Floats
    weights: Floats
    freedom: int

    def chance_of(self, difference: float) -> float:
        """How often equal services differ by this much or more, in this direction."""
        if abs(difference) < 1e-12:
            return 0.5
        squares = (difference / self.scales) ** 2
        # Wallace's mapping of Student's t to the normal distribution.
        shrink = (8 * self.freedom + 1) / (8 * self.freedom + 3)
        normal = shrink * np.sqrt(self.freedom * np.log1p(squares / self.freedom) / 2)
        return float(self.weights @ [math.erfc(z) for z in normal.tolist()]) / 2

    def margin(self) -> float:
        """Half of the 95% interval."""
        low, high = float(self.scales.min()), 5 * float(self.scales.max())
        for _ in range(14):
            middle = math.sqrt(low * high)
            low, high = (middle, high) if self.chance_of(middle) > 0.025 else (low, middle)
        return high


def pair_rows(before: Ints, after: Ints) -> tuple[Ints, Ints]:
    """The places, in the order of `before`, of the same occurrence of the same key. 0 is no key."""
    numbers = np.unique(np.concatenate([before, after]), return_inverse=True)[1]
    keys = []
    for own in (numbers[: len(before)], numbers[len(before) :]):
        order = np.argsort(own, kind="stable")
        occurrence = np.empty(len(own), np.int64)
        occurrence[order] = np.arange(len(own)) - np.searchsorted(own[order], own[order])
        keys.append(own * len(numbers) + occurrence)
    _, left, right = np.intersect1d(keys[0], keys[1], assume_unique=True, return_indices=True)
    order = np.argsort(left)
    order = order[before[left[order]] != 0]
    return left[order], right[order]


def _slots_of(count: int, slots: int) -> Ints:
    places: Ints = ((np.arange(count) + 0.5) * slots / count).astype(np.int64)
    return places


def _unrest(values: Floats) -> float:
    """About 1 for independent values, and more for ones that wander."""
    ordered = np.sort(values)
    ranks = np.searchsorted(ordered, values) + np.searchsorted(ordered, values, side="right")
    terms = ranks - ranks.mean()
    slots = min(len(terms), _SLOTS)
    waves = _cosines(slots)[:_SLOW_WAVES] @ np.bincount(_slots_of(len(terms), slots), terms, slots)
    return float(np.mean(waves**2) / (terms @ terms)) if terms.any() else 0.0


class Timeline:
    """Two runs' samples side by side in order of arrival, with each pair in one place.

    What a pair shares, such as a long prompt, then cancels and is not taken for noise.
    """

    def __init__(self, keys: tuple[Ints, Ints], values: tuple[Floats, Floats]) -> None:
        counts = len(keys[0]), len(keys[1])
        self._slots = min(*counts, _SLOTS)
        own = _slots_of(counts[0], self._slots), _slots_of(counts[1], self._slots)
        left, right = pair_rows(*keys)
        moved = own[0].copy(), own[1].copy()
        moved[0][left], moved[1][right] = own[1][right], own[0][left]
        self._orders = [(own[0], moved[1])]
        if np.abs(moved[1] - own[1]).mean() > _SHUFFLED * self._slots:
            self._orders.append((moved[0], own[1]))
        self.is_baseline_steady = _unrest(values[0]) <= _STEADY
        # If the baseline never wanders, a candidate that does has changed: that is not noise.
        self._has_memory = not self.is_baseline_steady or _unrest(values[1]) < _ERRATIC

    def noise(self, before: Floats, after: Floats) -> Noise:
        """Of `after.sum() - before.sum()`, given each side's terms less their mean."""
        powers = []
        for slots in self._orders:
            terms = np.bincount(slots[1], after, self._slots)
            terms -= np.bincount(slots[0], before, self._slots)
            powers.append((_cosines(self._slots) @ terms) ** 2)
        power = powers[0]
        if powers[1:]:
            # Each order shows one run's memory, and both show what is independent.
            flat = min(float(one[len(one) // 2 :].mean()) for one in powers)
            power = np.maximum(powers[0] + powers[1] - flat, (powers[0] + powers[1]) / 2)
        factors, log_weights = _memories(len(power))
        if not self._has_memory:
            factors, log_weights = factors[:1], log_weights[:1]
        variances = np.maximum(factors @ power, 1e-30)
        log_weights = log_weights - len(power) / 2 * np.log(variances)
        weights = np.exp(log_weights - log_weights.max())
        return Noise(scales=np.sqrt(variances), weights=weights / weights.sum(), freedom=len(power))


def chance_of_counts(before: tuple[int, int], after: tuple[int, int]) -> float:
    """How often equal services give `after` so large a share. Each is (those with it, all).

    It is Fisher's exact test, in one direction.
    """
    marked, total, drawn = before[0] + after[0], before[1] + after[1], after[1]
    if after[0] * before[1] <= before[0] * after[1]:
        return 1.0

    def log_ways(n: int, k: int) -> float:
        return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)

    chance = 0.0
    for count in range(after[0], min(marked, drawn) + 1):
        ways = log_ways(marked, count) + log_ways(total - marked, drawn - count)
        term = math.exp(ways - log_ways(total, drawn))
        chance += term
        if term <= chance * 1e-9:
            break
    return chance
