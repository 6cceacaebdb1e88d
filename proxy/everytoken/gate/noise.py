"""How far a difference between two runs can stray by chance.

Requests are not independent: a session's turns share a history, and neighbours in time share a
queue. So the requests of each figure are cut into blocks of whole sessions, in order of arrival,
with each pair in one block. The noise in a time or a mean is that of drawing those blocks again,
which is a block bootstrap. Every such figure is a sum, whose variance then has a closed form.

Rare events, such as failures, are too few for that. They get exact tests, and count by sessions.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from everytoken.store.stats import Floats, Ints

FEWEST = 8  # samples on each side, for any statement about noise
FEWEST_BLOCKS = 2.5  # of equal size

_BLOCKS = (6, 40)  # and between these, the cube root of the requests
_NORMAL_95 = 1.96
_STEADY = 2.0  # the variance among blocks, over that of independent samples

Mask = NDArray[np.bool_]


def _cut(sessions: Ints, count: int) -> Ints:
    _, firsts, of_row, sizes = np.unique(
        sessions, return_index=True, return_inverse=True, return_counts=True
    )
    order = np.argsort(firsts)
    blocks = np.empty(len(order), np.int64)
    blocks[order] = (np.cumsum(sizes[order]) - sizes[order] / 2) * count // max(len(sessions), 1)
    return blocks[of_row]


def _blocks_of(before: Ints, after: Ints) -> tuple[Ints, Ints]:
    """Each request's block, given its session. A session that both runs have is in one block."""
    count = int(np.clip(round(min(len(before), len(after)) ** (1 / 3)), *_BLOCKS))
    own, other = _cut(before, count), _cut(after, count)
    known, firsts = np.unique(before, return_index=True)
    is_shared = np.isin(after, known)
    other[is_shared] = own[firsts[np.searchsorted(known, after[is_shared])]]
    return own, other


def _worth_in_blocks(blocks: Ints) -> float:
    """As many blocks of equal size as would tell as much."""
    sizes = np.bincount(blocks).astype(float)
    return len(blocks) ** 2 / float(sizes @ sizes) if len(blocks) else 0.0


class Noise(NamedTuple):
    """The error of a difference between the runs. It follows Student's t."""

    scale: float
    blocks: float

    @property
    def _freedom(self) -> float:
        return max(self.blocks - 1, 1.0)

    @property
    def _shrink(self) -> float:
        """Of Wallace's mapping of Student's t to the normal distribution."""
        return (8 * self._freedom + 1) / (8 * self._freedom + 3)

    def chance_of(self, difference: float) -> float:
        """How often equal services differ by this much or more, in this direction."""
        if abs(difference) < 1e-12 or self.blocks < FEWEST_BLOCKS:
            return 0.5
        square = (difference / max(self.scale, 1e-12)) ** 2
        normal = self._shrink * math.sqrt(self._freedom * math.log1p(square / self._freedom) / 2)
        # Even if they agree to the last digit, a few blocks can all lie on one side by chance.
        return max(math.erfc(normal) / 2, 4.0**-self.blocks)

    def margin(self) -> float:
        """Half of the 95% interval."""
        if self.blocks < FEWEST_BLOCKS:
            return math.inf
        square = math.expm1((_NORMAL_95 / self._shrink) ** 2 / self._freedom)
        return self.scale * math.sqrt(self._freedom * square)


class Blocks:
    """The blocks of two runs' samples, given the session of each in order of arrival."""

    def __init__(self, before: Ints, after: Ints) -> None:
        self._sides = _blocks_of(before, after)
        self.count = min(map(_worth_in_blocks, self._sides))

    def holding(self, marks: Mask) -> int:
        """How many blocks have any of these samples of the candidate."""
        return len(np.unique(self._sides[1][marks]))

    def noise(self, before: Floats, after: Floats) -> Noise:
        """Of `after.sum() - before.sum()`, given each side's terms less their mean."""
        sums = np.bincount(self._sides[1], after, _BLOCKS[1])
        sums -= np.bincount(self._sides[0], before, _BLOCKS[1])
        variance = sums @ sums * self.count / max(self.count - 1, 1)
        return Noise(scale=math.sqrt(variance), blocks=self.count)

    def shift(self, before: Floats, after: Floats) -> tuple[float, float]:
        """The difference of the means, and how often equal services give one so far that way."""
        means = before.sum() / len(before), after.sum() / len(after)
        noise = self.noise((before - means[0]) / len(before), (after - means[1]) / len(after))
        return float(means[1] - means[0]), noise.chance_of(means[1] - means[0])

    def is_steady(self, values: Floats) -> bool:
        """Whether the baseline's blocks differ no more than independent samples would make them."""
        ordered = np.sort(values)
        ranks = np.searchsorted(ordered, values) + np.searchsorted(ordered, values, side="right")
        terms = ranks - ranks.mean()
        sums = np.bincount(self._sides[0], terms)
        return self.count >= FEWEST_BLOCKS and bool(sums @ sums <= _STEADY * (terms @ terms))


def _log_ways(count: int, chosen: int) -> float:
    return math.lgamma(count + 1) - math.lgamma(chosen + 1) - math.lgamma(count - chosen + 1)


def chance_of_at_least(marked: int, count: int, rate: float) -> float:
    """Of so many marks among independent draws. It is 1 for no more than their mean."""
    if marked <= rate * count:
        return 1.0
    chance = 0.0
    for more in range(marked, count + 1) if rate else ():
        log = _log_ways(count, more) + more * math.log(rate) + (count - more) * math.log1p(-rate)
        chance += (term := math.exp(log))
        if term <= chance * 1e-9:
            break
    return chance


def chance_of_counts(before: tuple[int, int], after: tuple[int, int]) -> float:
    """How often equal services give `after` so large a share. Each is (those with it, all).

    It is Fisher's exact test, in one direction.
    """
    marked, total, drawn = before[0] + after[0], before[1] + after[1], after[1]
    if after[0] * before[1] <= before[0] * after[1]:
        return 1.0
    chance = 0.0
    for count in range(after[0], min(marked, drawn) + 1):
        ways = _log_ways(marked, count) + _log_ways(total - marked, drawn - count)
        chance += (term := math.exp(ways - _log_ways(total, drawn)))
        if term <= chance * 1e-9:
            break
    return chance


def _by_session(values: NDArray[np.generic], sessions: Ints) -> Floats:
    places = np.unique(sessions, return_inverse=True)[1]
    means: Floats = np.bincount(places, values.astype(float)) / np.bincount(places)
    return means


def chance_of_signs(worse: Mask, better: Mask, sessions: Ints) -> float:
    """How often so many more sessions get worse than better: the sign test."""
    leads = _by_session(worse.astype(int) - better, sessions)
    return chance_of_at_least(int(np.sum(leads > 0)), int(np.sum(leads != 0)), 0.5)


def chance_of_excess(marks: Mask, sessions: Ints, allowed: float) -> float:
    """How often, at most, sessions have so large a share if its mean is `allowed`.

    It is Hoeffding's bound, which holds however alike a session's turns are.
    """
    shares = _by_session(marks, sessions)
    if (share := float(shares.mean())) <= allowed:
        return 1.0
    apart = share * math.log(share / max(allowed, 1e-9))
    apart += (1 - share) * math.log(max(1 - share, 1e-9) / (1 - allowed))
    return math.exp(-len(shares) * apart)
