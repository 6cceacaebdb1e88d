"""Shares out the waits for one thing among those who had it: a place, the cache, or the step."""

from typing import NamedTuple

import numpy as np

from everytoken.explain.account import UNTRACED, Blame
from everytoken.explain.curve import Bools, Curve, Floats, Ints, pairs, ratio, sum_by
from everytoken.store.ranks import Rows


class Spans(NamedTuple):
    row: Ints  # whose each is: unless said otherwise, as a culprit is named
    start: Floats
    end: Floats

    def where(self, is_kept: Bools) -> "Spans":
        return Spans(self.row[is_kept], self.start[is_kept], self.end[is_kept])


def by_step(steps: Rows, levels: Floats) -> Curve:
    knots = np.column_stack([steps["start"], steps["end"]]).ravel()
    return Curve(knots, np.column_stack([levels, np.zeros(len(levels))]).ravel())


def cache_weights(stays: Rows) -> Floats:
    """The tokens that each held, on average."""
    weights: Floats = 1 + stays["prompt_tokens"] + stays["output_tokens"] / 2
    return weights


class Holders:
    """`lost` is the share of each moment that one who waits loses to those who hold.

    A request of several choices may wait for its own. That is its own work, and nobody's blame.
    """

    def __init__(
        self, lost: Curve, *, waits: Spans, is_waiting: Bools, holds: Spans, weights: Floats
    ) -> None:
        self._waits, self._is_waiting = waits, is_waiting
        self._holds, self._weights = holds, weights
        # What a holder causes to one who waits, for each unit of its weight.
        self.each = Curve.combining(ratio, lost, Curve.of(holds.start, holds.end, weights))
        lost_s = lost.area(waits.start, waits.end) * is_waiting
        met = np.flatnonzero(lost_s > 0)
        met = met[np.argsort(waits.row[met], kind="stable")]
        self._own_hold, places = pairs(
            np.searchsorted(waits.row[met], holds.row),
            np.searchsorted(waits.row[met], holds.row, side="right"),
        )
        self._own_wait = met[places]
        self._own_pair_s = self._between(self._own_hold, self._own_wait)[2]
        # For each of `waits`.
        self.own_s = sum_by(self._own_wait, self._own_pair_s, len(lost_s))
        self.held_s: Floats = (lost_s - self.own_s).clip(0)

    def _between(self, holds: Ints, waits: Ints | int) -> tuple[Floats, Floats, Floats]:
        start = np.maximum(self._holds.start[holds], self._waits.start[waits])
        end = np.minimum(self._holds.end[holds], self._waits.end[waits])
        return start, end, self.each.area(start, end) * self._weights[holds]

    def blame(self, is_chosen: Bools) -> Blame:
        """For those of `waits`."""
        waits, holds, chosen = self._waits, self._holds, is_chosen & self._is_waiting
        waiting = Curve.of(waits.start[chosen], waits.end[chosen])
        felt = Curve.combining(np.multiply, waiting, self.each)
        own_s = sum_by(self._own_hold, self._own_pair_s * chosen[self._own_wait], len(holds.row))
        seconds = (felt.area(holds.start, holds.end) * self._weights - own_s).clip(0)
        # Those who are still there when the steps end have no stay yet.
        rest_s = max(0.0, self.held_s @ chosen - seconds.sum())
        return Blame(np.append(holds.row, UNTRACED), np.append(seconds, rest_s))

    def charges(self, wait: int) -> tuple[Ints, Floats, Floats, Floats]:
        """Places in `holds`, from when to when each was in the way, and the seconds it caused."""
        waits, holds = self._waits, self._holds
        is_there = (holds.start < waits.end[wait]) & (holds.end > waits.start[wait])
        there = np.flatnonzero(is_there & (holds.row != waits.row[wait]))
        return there, *self._between(there, wait)
