"""What each stay took of its engine, and what room that had, by the engine's steps."""

from functools import partial

import numpy as np

from everytoken.explain.backlog import Backlogs, Work
from everytoken.explain.curve import Curve, Floats, Ints, pairs, places_of, ratio, sum_by
from everytoken.explain.holders import cache_weights
from everytoken.store.ranks import LIMITS, Rank, Rows


class Clock:
    """It gains each step's amount evenly over that step. A `Curve` would be thrice the size."""

    def __init__(self, steps: Rows, amounts: Floats) -> None:
        self._steps, self._totals = steps, np.append(0.0, np.cumsum(amounts))

    def at(self, times: Floats) -> Floats:
        steps, totals = self._steps, self._totals
        step = np.searchsorted(steps["end"], times).clip(max=len(steps) - 1)
        done = ratio(times - steps["start"][step], steps["end"][step] - steps["start"][step])
        done.clip(0, 1, out=done)
        found: Floats = done * (totals[1:][step] - totals[step]) + totals[step]
        return found

    def reaching(self, readings: Floats) -> Floats:
        """The inverse of `at`."""
        steps, totals = self._steps, self._totals
        step = np.searchsorted(totals[1:], readings).clip(max=len(steps) - 1)
        done = ratio(readings - totals[step], totals[1:][step] - totals[step]).clip(0, 1)
        times: Floats = steps["start"][step] + done * (steps["end"][step] - steps["start"][step])
        return times

    def area(self, starts: Floats, ends: Floats) -> Floats:
        areas: Floats = (self.at(ends) - self.at(starts)).clip(0)
        return areas


def reading_s(rank: Rank) -> tuple[Floats, Floats]:
    """Each first read's `read_s` and `hog_s`, as in `Entries`."""
    steps, reads = rank.steps, rank.reads
    step, is_first = reads["step"], ~reads["is_again"]
    seconds = steps["seconds"][step] * is_first
    is_used_up = steps["limit"][step] == LIMITS.index("tokens")
    of_tokens = ratio(reads["tokens"] * 1.0, sum_by(step, reads["tokens"] * 1.0, 0)[step])
    return reads["share"] * seconds, steps["pace_share"][step] * seconds * is_used_up * of_tokens


def _work(rank: Rank, pace: Clock) -> Work:
    steps, holds, size = rank.steps, rank.holds, len(rank.stays)
    began = rank.stays["left"].copy()
    np.minimum.at(began, holds["stay"], holds["start"])
    readers = places_of(rank.reads["stay"], rank.stays["number"])
    is_own = (readers >= 0) & ~rank.reads["is_again"]
    readers = readers[is_own]
    read_s, hog_s = (sum_by(readers, each[is_own], size) for each in reading_s(rank))
    answered = began.copy()
    np.maximum.at(answered, readers, steps["end"][rank.reads["step"][is_own]])
    return Work(
        sent=rank.stays["sent"],
        began=began,
        answered=answered,
        left=rank.stays["left"],
        watched=rank.stays["left"],
        read_s=read_s,
        hog_s=hog_s,
        hold_s=sum_by(holds["stay"], pace.area(holds["start"], holds["end"]), size),
        tokens=cache_weights(rank.stays),
    )


def _room(rank: Rank, starts: Floats, ends: Floats) -> tuple[Floats, Floats]:
    """Each is the most that was held."""
    steps, holds = rank.steps, rank.holds
    spell, step = pairs(steps["end"].searchsorted(starts), steps["start"].searchsorted(ends))
    limit = steps["limit"][step]
    only_decodes = (limit == LIMITS.index("tokens")) & (steps["read_share"][step] == 0)
    cache = Curve.of(holds["start"], holds["end"], cache_weights(rank.stays)[holds["stay"]])
    found = []
    for ran_out, held in (
        ((limit == LIMITS.index("places")) | only_decodes, steps["running"][step]),
        (limit == LIMITS.index("cache"), cache.at(steps["start"][step])),
    ):
        most = np.ones(len(starts))
        np.maximum.at(most, spell, held)
        found.append(np.where(np.bincount(spell, ran_out, len(starts)) > 0, most, np.inf))
    return found[0], found[1]


def told_backlogs(rank: Rank, *, tenants: Ints, owners: Ints) -> Backlogs:
    pace = Clock(rank.steps, rank.steps["pace_share"] * rank.steps["seconds"])
    room = partial(_room, rank)
    return Backlogs(_work(rank, pace), pace=pace.area, room=room, tenants=tenants, owners=owners)
