"""Moves blame from those who stood in a queued request's way, to those whose absence would help it.

Each party of a spell gets the share of a victim's wait that its absence saves on paper. The others
keep what that leaves, and so does the victim's own party. Where two were both needed, the shares
sum to more than the wait.
"""

from collections.abc import Iterator
from typing import NamedTuple, get_args

import numpy as np

from everytoken.explain.account import JOINT, Blamed, Charge, Kind, Part
from everytoken.explain.backlog import ROLES, Backlogs
from everytoken.explain.curve import Bools, Curve, Floats, Ints, pairs, places_of, ratio, sum_by
from everytoken.explain.holders import Spans

_DUST_S = 1e-7
_PAPERS_ERROR = 0.03  # of a wait: a smaller gain is none
_LEAST_REPLAYED = 0.5  # of a wait: if the paper shows less of it, less blame moves
_MOST_OFF = 1 / 3  # a spell recurs on paper unless so much of its waiting is off by so much


class Claims(NamedTuple):
    """Each of `uses` costs its weight times `lost` to each wait that `is_waiting` beside it."""

    kind: Kind
    lost: Curve
    is_waiting: Bools
    uses: Spans  # by stay
    weights: Floats


class Passed(NamedTuple):
    kind: Blamed
    stays: Ints
    seconds: Floats  # below 0 for those that pass it on


class _Met:
    """Where some claims' uses met the victims' waits. Times are on a clock that runs at `lost`."""

    def __init__(self, claims: Claims, backlogs: Backlogs, *, waits: Spans, victims: Ints) -> None:
        """`waits` are by place in `victims`, which are stays."""
        owners = backlogs.owners
        uses, clock = claims.uses, claims.lost.area_until
        use, spell = pairs(
            np.searchsorted(backlogs.ends, uses.start), np.searchsorted(backlogs.starts, uses.end)
        )
        start = np.maximum(uses.start[use], backlogs.starts[spell])
        end = np.minimum(uses.end[use], backlogs.ends[spell])
        self.kind, self.stays, self._weights = claims.kind, uses.row[use], claims.weights[use]
        self._roles = backlogs.role_of(self.stays, spell)
        self._start, self._end = clock(start), clock(end)
        self._waits = Spans(waits.row, clock(waits.start), clock(waits.end))

        # A request is not in its own way. Its waits do not overlap, so one order serves both ends.
        whose, user = owners[victims[waits.row]], np.append(owners, -1)[self.stays]
        order = np.lexsort((waits.start, whose))
        self._own_use, places = pairs(
            np.searchsorted((whose + 1j * waits.end)[order], user + 1j * start, "right"),
            np.searchsorted((whose + 1j * waits.start)[order], user + 1j * end),
        )
        own_use, own_wait = self._own_use, order[places]
        own_s = np.minimum(self._end[own_use], self._waits.end[own_wait])
        own_s -= np.maximum(self._start[own_use], self._waits.start[own_wait])
        self._own_s, self._own_victim = own_s * self._weights[own_use], waits.row[own_wait]

        self.seconds: Floats = np.zeros((len(victims), ROLES + 1))  # by victim and role
        for role, its in self._by_role():
            in_use = Curve.of(self._start[its], self._end[its], self._weights[its])
            met_s = in_use.area(self._waits.start, self._waits.end)
            self.seconds[:, role] = sum_by(waits.row, met_s, len(victims))
        np.subtract.at(self.seconds, (self._own_victim, self._roles[own_use]), self._own_s)
        self.seconds = self.seconds.clip(0)

    def _by_role(self) -> Iterator[tuple[int, Bools]]:
        return ((role, self._roles == role) for role in np.unique(self._roles).tolist())

    def caused_s(self, shares: Floats) -> Floats:
        """By each of `stays`, of these shares by victim and role."""
        waits, seconds = self._waits, np.zeros(len(self.stays))
        for role, its in self._by_role():
            some = np.flatnonzero(shares[waits.row, role])
            waiting = Curve.of(waits.start[some], waits.end[some], shares[waits.row[some], role])
            seconds[its] = waiting.area(self._start[its], self._end[its]) * self._weights[its]
        own_s = self._own_s * shares[self._own_victim, self._roles[self._own_use]]
        return seconds - sum_by(self._own_use, own_s, len(seconds))


class Passing:
    """For the `subjects` of an account, which are stays. `waits` are by place in them."""

    def __init__(
        self, backlogs: Backlogs, *, claims: list[Claims], waits: Spans, subjects: Ints
    ) -> None:
        self._backlogs = backlogs
        found = places_of(subjects, backlogs.victims)
        self._subjects = np.flatnonzero(found >= 0)
        self._victim_of = np.where(found < 0, -1, np.cumsum(found >= 0) - 1)
        found, stays = found[self._subjects], subjects[self._subjects]
        self._spells = spells = backlogs.spells[found]
        victim = self._victim_of[waits.row]
        waits = Spans(victim, waits.start, np.minimum(waits.end, backlogs.ends[spells][victim]))
        counts = (victim >= 0) & (waits.end > waits.start)
        self._met = [
            _Met(each, backlogs, waits=waits.where(counts & each.is_waiting), victims=stays)
            for each in claims
        ]

        direct_s = np.sum([each.seconds for each in self._met], axis=0)
        wait_s, delay_s = direct_s.sum(axis=1, keepdims=True), backlogs.delay_s[found, None]
        is_off = np.minimum(delay_s, wait_s) < (1 - _MOST_OFF) * np.maximum(delay_s, wait_s)
        off_s, all_s = (sum_by(spells, each[:, 0], 0) for each in (wait_s * is_off, wait_s))
        self._unsettled_s = wait_s[:, 0] * (off_s > _MOST_OFF * all_s)[spells]
        self._move(found, direct_s)

    def _move(self, victims: Ints, direct_s: Floats) -> None:
        """`direct_s` is for how long each role stood in each one's way."""
        backlogs, spells = self._backlogs, self._spells
        stays, delay_s = backlogs.victims[victims], backlogs.delay_s[victims, None]
        wait_s = direct_s.sum(axis=1, keepdims=True)
        self._owed = since, until = backlogs.owing(victims, most_s=wait_s)
        is_pooled = np.arange(ROLES + 1) == backlogs.role_of(stays, spells)[:, None]
        is_pooled[:, ROLES] = True
        shares = ratio(backlogs.saved_s[victims], np.broadcast_to(delay_s, since.shape))
        # One tenant's requests are not each blamed for all of a wait.
        shares /= (shares.sum(axis=1) * backlogs.has_one_tenant[spells]).clip(1)[:, None]
        moved_s = np.zeros_like(direct_s)
        moved_s[:, :ROLES] = shares * wait_s - direct_s[:, :ROLES]
        moved_s *= ratio(delay_s, _LEAST_REPLAYED * wait_s).clip(max=1)
        moved_s *= ~is_pooled & ((moved_s < 0) | (moved_s > _PAPERS_ERROR * wait_s))
        self._gained_s = moved_s[:, :ROLES].clip(0) * (until - since > _DUST_S)

        # What is gained comes from parties that caused less than they met, and then from the pool.
        due_s = self._gained_s.sum(axis=1, keepdims=True)
        taken_s = np.zeros_like(direct_s)
        for spare_s in ((-moved_s).clip(0), direct_s * is_pooled):
            share = ratio(due_s, spare_s.sum(axis=1, keepdims=True)).clip(0, 1)
            taken_s += share * spare_s
            due_s = due_s - (share * spare_s).sum(axis=1, keepdims=True)
        self._taken = ratio(taken_s, direct_s)
        self._joint_s = due_s[:, 0] * (due_s[:, 0] > _DUST_S)
        self._joint_share = ratio(self._joint_s, wait_s[:, 0])

    def unsettled_s(self, shares: Floats) -> float:
        """Of that share of each subject's wait: that in spells which went otherwise on paper."""
        return float(self._unsettled_s @ shares[self._subjects])

    def _share_out(self, gained_s: Floats, victims: Ints | slice) -> tuple[Ints, Floats]:
        some = gained_s > 0
        since, until = (each[victims][some] for each in self._owed)
        return self._backlogs.debts.line.share_out(since, until, gained_s[some])

    def passed(self, subjects: Bools | Floats) -> Iterator[Passed]:
        """For those subjects, or for that share of each."""
        is_chosen = subjects[self._subjects]
        taken = self._taken * is_chosen[:, None]
        by_kind: dict[Blamed, Floats] = {JOINT: self._joint_s * is_chosen}
        for met in self._met:
            if (taken_s := (met.seconds * taken).sum(axis=1)).any():
                by_kind[met.kind] = by_kind.get(met.kind, 0) + taken_s
                yield Passed(met.kind, met.stays, -met.caused_s(taken))
        for kind, seconds in by_kind.items():
            gained_s = self._gained_s * ratio(seconds, self._gained_s.sum(axis=1))[:, None]
            if gained_s.any():
                yield Passed(kind, *self._share_out(gained_s, slice(None)))

    def applied(self, subject: int, charges: list[Charge], stays: Ints) -> list[Charge]:
        """A subject's charges, with their blame moved. `stays` are those of their culprits."""
        victim = self._victim_of[subject]
        if victim < 0 or not charges or not self._gained_s[victim].any():
            return charges
        backlogs, spell = self._backlogs, self._spells[victim]
        start, end, seconds = np.array([(c.start, c.end, c.seconds) for c in charges]).T
        roles = backlogs.role_of(stays, np.full(len(stays), spell))
        within = ratio(backlogs.ends[spell] - start, end - start).clip(0, 1)
        passed_s = seconds * within * self._taken[victim, roles]
        moved_s = passed_s + seconds * within * self._joint_share[victim]
        kept = zip(charges, (seconds - passed_s).tolist(), strict=True)
        found = [charge._replace(seconds=kept_s) for charge, kept_s in kept if kept_s > 0]
        debtors, gained_s = self._share_out(self._gained_s[[victim]], np.array([victim]))
        shares = gained_s / gained_s.sum()
        for part in get_args(Part):
            if (some := (moved_s > 0) & [each.part == part for each in charges]).any():
                span = float(start[some].min()), float(end[some].max())
                owed = backlogs.owners[debtors].tolist(), (shares * moved_s[some].sum()).tolist()
                found += [
                    Charge(owner, part, "backlog", *span, owed_s)
                    for owner, owed_s in zip(*owed, strict=True)
                    if owed_s
                ]
        return found
