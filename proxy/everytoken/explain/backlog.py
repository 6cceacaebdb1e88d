"""What each party's absence would have saved those who queued, by serving them again without it.

After a burst, the queue holds requests that would be long gone but for the burst. So who stood in a
request's way does not say who caused its wait.

A *spell* lasts while requests queue. Its *members* are those that were there, with the work that
they had left. Its *parties* are its heaviest tenants, or its heaviest requests if it has but one
tenant. Each party has a *role*, its place by weight, so that one replay serves all spells.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from everytoken.explain.account import LEAST_WAIT_S
from everytoken.explain.curve import Bools, Curve, Floats, Ints, pairs, ratio, sum_by
from everytoken.explain.replay import Entries, delays_s

ROLES = 6
_LEAST_QUEUE_S = 0.1
_LULL_S = 1.0  # a shorter one does not end a spell
_MOST_MEMBERS = 100_000  # to serve at once, which bounds memory. A spell is never cut
_LEAST_WEIGHT = 0.02  # of a spell's
_STANDS_OUT = 2  # times the heaviest that gets no role: among equals, none is singled out
_PEER = 1 / 3  # of the heaviest request: a lighter one only stood in line


class Work(NamedTuple):
    """An entry for each stay in one engine. The seconds are those of `Entries`."""

    sent: Floats
    began: Floats  # it was let in
    answered: Floats  # its prompt was read
    left: Floats
    watched: Floats  # its delay counts until then
    read_s: Floats
    hog_s: Floats
    hold_s: Floats
    tokens: Floats


# Given spells' starts and ends: the places and the cache of each, or infinity if they sufficed.
Room = Callable[[Floats, Floats], tuple[Floats, Floats]]
Pace = Callable[[Floats, Floats], Floats]  # what the pace clock gains between two times


def _spells(work: Work, queued: Ints) -> tuple[Floats, Floats]:
    """Their starts and ends, if some request waited long."""
    sent = work.sent
    queued = queued[np.argsort(sent[queued], kind="stable")]
    reach = np.maximum.accumulate(work.answered[queued]) + _LULL_S
    firsts = np.flatnonzero(sent[queued] > np.append(-np.inf, reach[:-1]))
    is_long = np.maximum.reduceat((work.began - sent)[queued], firsts) >= LEAST_WAIT_S
    return sent[queued[firsts]][is_long], np.maximum.reduceat(reach, firsts)[is_long]


def _weighed(spell: Ints, party: Ints, weights: Floats) -> tuple[Ints, Ints, Floats]:
    """Each member's group, which is its party in its spell, and each group's spell and share."""
    _, firsts, group = np.unique(spell + 1j * party, return_index=True, return_inverse=True)
    spells = spell[firsts]
    all_weights = sum_by(spell, weights, 0)[spells]
    return group, spells, ratio(sum_by(group, weights, 0), all_weights)


def _roles(spell: Ints, party: Ints, weights: Floats, *, of_requests: Bools) -> Ints:
    """Of each member, or ROLES if it has none."""
    group, spells, shares = _weighed(spell, party, weights)
    order = np.lexsort((-shares, spells))
    place = np.empty_like(order)
    place[order] = np.arange(len(order)) - np.searchsorted(spells, spells)
    next_share = sum_by(spells, shares * (place == ROLES), 0)[spells]
    peer_share = _PEER * sum_by(spells, shares * (place == 0), 0)[spells] * of_requests[spells]
    least = np.maximum(_STANDS_OUT * next_share, peer_share).clip(_LEAST_WEIGHT)
    stands_out = (place < ROLES) & (shares >= least)
    roles: Ints = np.where(stands_out, place, ROLES)[group]
    return roles


class Line(NamedTuple):
    """Some stays' work, end to end."""

    stay: Ints
    edges: Floats  # where each begins, and the last ends

    def between(self, since: float, until: float) -> "Line":
        first = np.searchsorted(self.edges, since, "right") - 1
        edges = self.edges[first : np.searchsorted(self.edges, until) + 1]
        return Line(self.stay[first:][: len(edges) - 1], edges)

    def share_out(self, since: Floats, until: Floats, seconds: Floats) -> tuple[Ints, Floats]:
        """Each of `seconds`, among the stays whose work lies between its two ends."""
        stay, edges = self.between(since.min(), until.max())
        return stay, Curve.of(since, until, seconds / (until - since)).area(edges[:-1], edges[1:])


class Debts(NamedTuple):
    """The work of the members that have roles, by spell, role and time."""

    keys: NDArray[np.complex128]
    line: Line


def _members(work: Work, starts: Floats, ends: Floats, *, is_full: Bools) -> tuple[Ints, Ints]:
    """Their stays and their spells, in order of arrival."""
    stay, spell = pairs(np.searchsorted(ends, work.sent), np.searchsorted(starts, work.left))
    # Where there was room for all, one that only decoded was in nobody's way.
    matters = is_full[spell] | (work.answered[stay] > starts[spell])
    stay, spell = stay[matters], spell[matters]
    order = np.lexsort((work.sent[stay], spell))
    return stay[order], spell[order]


def _within(work: Work, *, since: Floats, pace: Pace) -> Work:
    """What was left of each at that time."""
    began = np.maximum(work.began, since)
    unread = ratio(work.answered - began, work.answered - work.began).clip(0, 1)
    return work._replace(
        sent=np.maximum(work.sent, since),
        began=began,
        read_s=work.read_s * unread,
        hog_s=work.hog_s * unread,
        hold_s=np.minimum(work.hold_s, pace(began, work.left)),
    )


class _Served(NamedTuple):
    """What the paper says of some spells."""

    victims: Ints
    spells: Ints
    delay_s: Floats
    saved_s: Floats
    debtors: Ints
    keys: NDArray[np.complex128]
    debts_s: Floats


class Backlogs:
    """Of one engine. `tenants` and `owners` say whose each stay is.

    A victim is a stay that queued in a spell that has parties. Only its delay in that spell counts.
    """

    def __init__(self, work: Work, *, pace: Pace, room: Room, tenants: Ints, owners: Ints) -> None:
        self._began, self.owners, self._tenants = work.began, owners, tenants
        self.victims: Ints = np.zeros(0, int)
        if not (work.began - work.sent >= LEAST_WAIT_S).any():
            return
        is_queued = work.began - work.sent >= _LEAST_QUEUE_S
        self.starts, self.ends = starts, ends = _spells(work, np.flatnonzero(is_queued))
        self._places, self._cache = room(starts, ends)
        self.has_one_tenant = np.zeros(len(starts), bool)
        self._parties = np.full((len(starts), ROLES + 1), np.iinfo(int).min)
        is_full = np.minimum(self._places, self._cache) < np.inf
        stay, spell = _members(work, starts, ends, is_full=is_full)
        cuts = np.unique(spell.searchsorted(spell[::_MOST_MEMBERS]))[1:]
        some = zip(np.split(stay, cuts), np.split(spell, cuts), strict=True)
        parts = [self._serve(work, *each, pace=pace) for each in some]
        served = _Served(*map(np.concatenate, zip(*parts, strict=True)))
        self.victims, self.spells = served.victims, served.spells
        # On paper: each victim's delay, and what each role's absence saves of it.
        self.delay_s, self.saved_s = served.delay_s, served.saved_s
        edges = np.append(0.0, np.cumsum(served.debts_s))
        self.debts = Debts(served.keys, Line(served.debtors, edges))

    def _serve(self, work: Work, stay: Ints, spell: Ints, *, pace: Pace) -> _Served:
        """The members of some whole spells."""
        entries, debts_s, weights = self._entries(work, stay, spell, pace=pace)
        role = self._cast(stay, spell, weights)
        since, sent, began = self.starts[spell], work.sent[stay], work.began[stay]
        debtors = np.flatnonzero(role < ROLES)
        keys = (ROLES * spell + role + 1j * np.maximum(began, since))[debtors]
        debtors = debtors[np.argsort(keys, kind="stable")]
        has_parties = np.isin(spell, spell[debtors])
        is_victim = has_parties & (began - sent >= _LEAST_QUEUE_S) & (sent >= since)
        del weights, since, sent, began  # one spell may have a million members
        delay_s = delays_s(entries, has_parties)[is_victim]
        saved_s = np.zeros((len(delay_s), ROLES), "f")
        for absent in range(ROLES):
            is_there = np.isin(spell, spell[role == absent]) & (role != absent)
            less_s = delay_s - delays_s(entries, is_there)[is_victim]
            saved_s[:, absent] = less_s.clip(0) * is_there[is_victim]
        return _Served(
            victims=stay[is_victim],
            spells=spell[is_victim],
            delay_s=delay_s,
            saved_s=saved_s,
            debtors=stay[debtors],
            keys=np.sort(keys),
            debts_s=debts_s[debtors],
        )

    def _entries(
        self, work: Work, stay: Ints, spell: Ints, *, pace: Pace
    ) -> tuple[Entries, Floats, Floats]:
        """With the time for which each had the engine, and that times those who then queued."""
        starts, ends = self.starts, self.ends
        rest = _within(Work(*(column[stay] for column in work)), since=starts[spell], pace=pace)
        until = np.minimum(rest.left, ends[spell])
        holding_s = np.minimum(rest.hold_s, pace(rest.began, until))
        holding_s *= np.maximum(1 / self._places[spell], rest.tokens / self._cache[spell])
        watched_s = np.minimum(rest.hold_s, pace(rest.began, np.minimum(rest.watched, until)))
        rest = rest._replace(left=until, watched=until)  # which frees both
        queued = np.flatnonzero(np.bincount(stay[(work.began - work.sent)[stay] >= _LEAST_QUEUE_S]))
        queue = Curve.of(work.sent[queued], work.began[queued])
        reading_s = rest.read_s + rest.hog_s
        weights = reading_s * queue.mean(rest.began, rest.answered)
        weights += holding_s * queue.mean(rest.began, until)
        del queue, queued
        # On paper the spells lie so far apart that none reaches the next.
        lengths_s = 2 * (ends - starts + sum_by(spell, reading_s + rest.hold_s, len(starts)))
        entries = Entries(
            turn=rest.began * (rest.answered > starts[spell]),
            arrived=rest.sent - starts[spell] + (np.cumsum(lengths_s) - lengths_s)[spell],
            read_s=rest.read_s,
            hog_s=rest.hog_s,
            hold_s=rest.hold_s,
            tokens=rest.tokens,
            places=self._places[spell],
            cache=self._cache[spell],
            watched_s=watched_s,
        )
        return entries, reading_s + holding_s, weights

    def _cast(self, stay: Ints, spell: Ints, weights: Floats) -> Ints:
        """Chooses the parties, and gives each member's role."""
        _, spells, shares = _weighed(spell, self._tenants[stay], weights)
        tenant_counts = np.bincount(spells[shares >= _LEAST_WEIGHT], minlength=len(self.starts))
        self.has_one_tenant |= tenant_counts == 1
        party = self._party(stay, spell)
        role = _roles(spell, party, weights, of_requests=self.has_one_tenant)
        self._parties[spell, role] = party
        return role

    def _party(self, stays: Ints, spells: Ints) -> Ints:
        return np.where(self.has_one_tenant[spells], self.owners[stays], self._tenants[stays])

    def role_of(self, stays: Ints, spells: Ints) -> Ints:
        """ROLES for one that has none, or that is -1."""
        is_it = self._parties[spells] == self._party(stays, spells)[:, None]
        is_it[:, ROLES] = True
        roles: Ints = np.where(stays < 0, ROLES, is_it.argmax(axis=1))
        return roles

    def owing(self, victims: Ints, *, most_s: Floats) -> tuple[Floats, Floats]:
        """For each role: where on the line its last work lies, of that begun before a victim's."""
        keys, edges = self.debts.keys, self.debts.line.edges
        groups = ROLES * self.spells[victims, None] + np.arange(ROLES)
        first = edges[np.searchsorted(keys, groups + 0j)]
        last = edges[np.searchsorted(keys, groups + 1j * self._began[self.victims[victims], None])]
        return np.maximum(first, last - most_s), last

    def owing_until(self, stays: Bools) -> float:
        """The end of the last spell in which one of these has a role."""
        if not len(self.victims):
            return -np.inf
        spells = self.debts.keys.real[stays[self.debts.line.stay]].astype(int) // ROLES
        return float(self.ends[spells].max(initial=-np.inf))
