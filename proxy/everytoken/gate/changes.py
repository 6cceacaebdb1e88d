"""The change in a figure between two runs, its 95% interval, and whether it is more than noise."""

import math
from typing import Literal

import msgspec
import numpy as np

from everytoken.gate.noise import FEWEST, FEWEST_BLOCKS, Blocks, chance_of_counts
from everytoken.store.stats import ENOUGH_FOR_P99, Floats, Ints

Finding = Literal["better", "worse", "noise", "unknown"]

_NEIGHBOURS = 3  # requests apart
_FARTHEST = math.log(1000)  # how far from its change an interval's end is looked for


class Change(msgspec.Struct, kw_only=True):
    baseline: float | None
    candidate: float | None
    change: float | None  # candidate / baseline - 1
    interval: tuple[float, float] | None  # 95%
    finding: Finding


def untested(before: float | None, after: float | None) -> Change:
    change = after / before - 1 if before and after else None
    return Change(baseline=before, candidate=after, change=change, interval=None, finding="unknown")


def _finding(low: float, high: float, *, rising: Finding) -> Finding:
    falling: Finding = "worse" if rising == "better" else "better"
    return rising if low > 1e-9 else falling if high < -1e-9 else "noise"


class Rate:
    """One sum over another, such as tokens over seconds, in each of two runs.

    Every array is in order of arrival, with FEWEST entries or more. `kinds` number the kinds of
    request, if both runs were sent the same mix of them: that one kind gained more than another is
    then no noise.
    """

    def __init__(
        self,
        blocks: Blocks,
        *,
        amounts: tuple[Floats, Floats],
        costs: tuple[Floats, Floats],
        kinds: tuple[Ints, Ints] | None = None,
    ) -> None:
        terms = [a / a.sum() - c / c.sum() for a, c in zip(amounts, costs, strict=True)]
        for own, kind in zip(terms, kinds or (), strict=False):
            counts = np.bincount(kind)
            own -= np.where(counts >= FEWEST, np.bincount(kind, own) / np.maximum(counts, 1), 0)[
                kind
            ]
        self._noise = blocks.noise(terms[0], terms[1])

    def chance_of(self, ratio: float) -> float:
        """How often equal services are this far apart, in this direction."""
        return self._noise.chance_of(math.log(ratio))

    def change(self, before: float, after: float) -> Change:
        if self._noise.blocks < FEWEST_BLOCKS:
            return untested(before, after)
        change, reach = untested(before, after), math.exp(min(self._noise.margin(), _FARTHEST))
        change.interval = after / before / reach - 1, after / before * reach - 1
        change.finding = _finding(*change.interval, rising="better")
        return change


class Latencies:
    """Two runs' samples of one latency, in order of arrival, with FEWEST or more in each.

    A percentile of few samples jumps about, so its noise is taken from the band of samples around
    it: are the candidate's higher there than the baseline's, once divided by some ratio? The
    interval holds the ratios for which that cannot be told.
    """

    def __init__(self, blocks: Blocks, values: tuple[Floats, Floats]) -> None:
        self.values = values
        self.count = min(map(len, values))
        self._logs = [np.log(np.maximum(side, 1e-9)) for side in values]
        self.blocks = blocks

    def _band(self, percent: int) -> tuple[float, float]:
        """The middle 300 samples of each side, or the slowest 15, as far as that is a band."""
        least, samples, most = (0.04, 300, 0.5) if percent == 50 else (0.004, 15, 0.25)
        width = min(max(samples / self.count, least), most)
        top = min(percent / 100 + width / 2, 1.0)
        return top - width, top

    def _lead(self, percent: int, log_ratio: float) -> tuple[float, float]:
        """How far the candidate lies above the baseline in the band, and the chance of that."""
        sides = [self._logs[0], self._logs[1] - log_ratio]
        pooled = np.concatenate(sides)
        places = [round(share * (len(pooled) - 1)) for share in self._band(percent)]
        low, high = np.partition(pooled, places)[places]
        if high - low > 1e-9:
            sides = [np.minimum(np.maximum(side, low), high) for side in sides]
        else:  # the band is one value, many times over
            sides = [np.sign(np.round(side - low, 9)) for side in sides]
        return self.blocks.shift(sides[0], sides[1])

    def chance_of_rise(self, percent: int) -> float:
        """How often an equal candidate looks this much slower."""
        lead, chance = self._lead(percent, 0.0)
        return chance if lead > 0 else 1 - chance

    def chance_of_more_over(self, limit: float) -> float:
        """How often an equal candidate passes a limit so much more often.

        Slow requests close together are one event. It is 1 for a baseline that wanders, where
        even those far apart may share a cause.
        """
        if not self.blocks.is_steady(self.values[0]):
            return 1.0
        places = [np.flatnonzero(side > limit) for side in self.values]
        events = [int(np.sum(np.diff(own, prepend=-math.inf) > _NEIGHBOURS)) for own in places]
        before, after = zip(events, map(len, self.values), strict=True)
        return chance_of_counts(before, after)

    def rose_past(self, percent: int, ratio: float) -> bool:
        """Whether the band as a whole, and not the percentile alone, rose by this ratio."""
        return self._lead(percent, math.log(ratio))[0] > 0

    def _edge(self, percent: int, start: float, direction: int) -> float:
        """The interval's end on one side of the measured change, as the log of a ratio."""

        def is_out(log_ratio: float) -> bool:
            lead, chance = self._lead(percent, log_ratio)
            return lead * direction < 0 and chance < 0.025

        if is_out(start):
            return start
        steps = [0.01 * 3**power for power in range(6)] + [_FARTHEST]
        if (to_no_change := -start * direction) > 0:  # which alone decides the finding
            ends_before = is_out(0.0)
            steps = [step for step in steps if (step < to_no_change) == ends_before]
            steps += [to_no_change] * ends_before
            inside = 0.0 if ends_before else to_no_change
        else:
            inside = 0.0
        for outside in steps:
            if is_out(start + direction * outside):
                break
            inside = outside
        else:
            # No ratio can be ruled out, so it ends at the largest that two samples have.
            before, after = (direction * side for side in self._logs)
            widest = float(after.max() - before.min()) - direction * start
            return start + direction * max(widest, to_no_change, 0.0)
        for _ in range(6):
            middle = (inside + outside) / 2
            is_beyond = is_out(start + direction * middle)
            inside, outside = (inside, middle) if is_beyond else (middle, outside)
        return start + direction * inside

    def change(self, percent: int) -> Change:
        change = untested(*(float(np.percentile(side, percent)) for side in self.values))
        if change.change is None or self.blocks.count < FEWEST_BLOCKS:
            return change
        low, high = (self._edge(percent, math.log1p(change.change), way) for way in (-1, 1))
        change.interval = math.expm1(low), math.expm1(high)
        if self.count >= (FEWEST if percent == 50 else ENOUGH_FOR_P99):
            change.finding = _finding(low, high, rising="worse")
        return change
