"""Moves blame from requests that were in the way only because of a backlog, to the backlog.

Such a request was itself delayed, or held room that only the chief made scarce. On paper it and its
victim never meet: it is done before the victim arrives, or comes after that would have left.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from everytoken.explain.account import Kind
from everytoken.explain.backlog import Backlogs
from everytoken.explain.curve import Bools, Curve, Floats, Ints, Keyed, overlaps, ratio, sum_by
from everytoken.explain.holders import Spans

_DUST_S = 1e-7


class Claims(NamedTuple):
    """Each of `uses` costs its weight times `lost` to each wait that `is_waiting` beside it."""

    kind: Kind
    lost: Curve
    is_waiting: Bools
    uses: Spans  # by stay
    weights: Floats


class Victims(NamedTuple):
    waits: Spans  # by place in the next two
    stays: Ints
    arrived: Floats


class Passed(NamedTuple):
    kind: Kind
    stays: Ints
    seconds: Floats  # below 0 for those that pass it on


class _Apart(NamedTuple):
    """One way never to meet: a stay's key is below a victim's."""

    stay_keys: Floats
    victim_keys: Floats


class _Late(NamedTuple):
    """The part of some claims that is passed on. Times are on a clock that runs at `lost`."""

    kind: Kind
    stays: Ints
    uses: Keyed
    weights: Floats
    victims: Ints
    waits: Keyed
    seconds: Floats  # of each wait


class Passing:
    """By one paper, for the victims that go by it."""

    def __init__(
        self, backlogs: Backlogs, paper: int, *, claims: list[Claims], victims: Victims
    ) -> None:
        self._backlog, is_ours, self._is_ahead = backlogs.papers[paper]
        self._lateness = backlogs.lateness
        self._waits, self._arrived = victims.waits, victims.arrived
        self._outstanding_s = self._backlog.outstanding_s.at(self._arrived) * is_ours[victims.stays]
        sent = np.where(self._backlog.was_overdue, backlogs.sent, -np.inf)
        due = np.maximum(backlogs.due, backlogs.sent)[victims.stays]
        self._ways = _Apart(self._backlog.done_at, self._arrived), _Apart(-sent, -due)
        found = (self._late_of(each, way) for each in claims for way in self._ways)
        self._late = [late for late in found if late]
        all_s = np.zeros(len(due))
        for late in self._late:
            all_s += sum_by(late.victims, late.seconds, len(due))
        # A backlog delays nobody by more than its own length.
        self._taken = ratio(self._outstanding_s, all_s).clip(max=1)

    def _passable(self, stays: Ints, *, is_reading: bool) -> Floats:
        shares: Floats = np.maximum(self._lateness[stays], self._is_ahead[stays] & (not is_reading))
        return shares

    def _late_of(self, claims: Claims, way: _Apart) -> _Late | None:
        uses, waits, clock = claims.uses, self._waits, claims.lost.area_until
        keys = way.stay_keys[uses.row]
        weights = self._passable(uses.row, is_reading=claims.kind == "prefill") * claims.weights
        is_done = self._backlog.done_at[uses.row] < uses.end
        late = np.flatnonzero((uses.row >= 0) & is_done & (keys < np.inf) & (weights > 0))
        met = np.flatnonzero(claims.is_waiting & (self._outstanding_s > 0)[waits.row])
        in_use = Curve.of(uses.start[late], uses.end[late])
        met = met[in_use.area(waits.start[met], waits.end[met]) > 0]
        if not len(met):
            return None
        victims, weights = waits.row[met], weights[late]
        used = Keyed(clock(uses.start[late]), clock(uses.end[late]), keys[late])
        waited = Keyed(clock(waits.start[met]), clock(waits.end[met]), way.victim_keys[victims])
        seconds = overlaps(waited, lower=used, weights=weights)
        is_kept = seconds > _DUST_S
        waited = Keyed(*(column[is_kept] for column in waited))
        return _Late(
            claims.kind, uses.row[late], used, weights, victims[is_kept], waited, seconds[is_kept]
        )

    def passed(self, victims: Bools) -> Iterator[Passed]:
        for late in self._late:
            if not len(chosen := np.flatnonzero(victims[late.victims])):
                continue
            arrived, taken = (each[late.victims[chosen]] for each in (self._arrived, self._taken))
            start, end, keys = (column[chosen] for column in late.waits)
            uses = late.uses._replace(key=-late.uses.key)
            given_s = overlaps(uses, lower=Keyed(start, end, -keys), weights=taken) * late.weights
            yield Passed(late.kind, late.stays, -given_s)
            yield Passed(late.kind, *self._backlog.share_out(arrived, late.seconds[chosen] * taken))

    def takes(self, victim: int) -> bool:
        return bool(self._taken[victim])

    def share_passed(self, victim: int, stays: Ints, *, is_reading: bool) -> Floats:
        """Of what each of these cost the victim."""
        before, after = (way.stay_keys[stays] < way.victim_keys[victim] for way in self._ways)
        shares: Floats = self._passable(stays, is_reading=is_reading)
        shares *= (stays >= 0) & (before | after)
        return shares * float(self._taken[victim])

    def share_out(self, victim: int, seconds: float) -> tuple[Ints, Floats]:
        return self._backlog.share_out(self._arrived[[victim]], np.array([seconds]))
