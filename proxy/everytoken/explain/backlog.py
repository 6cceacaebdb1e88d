"""Whose work a rank's backlog is, which is not always the work that is waiting.

After a burst, the queue holds requests that would be long gone but for the burst. To see through
that, the same work is done again on paper, in another order: first that of the tenant with least
outstanding, and of that the newest. A load that the engine keeps up with is then done as it comes,
and what stays outstanding is the burst, for as long as the real backlog lasts.

A request's work is the time for which it had what another could lack. A spell lasts until none is
outstanding, and its chief is the tenant that would have the largest backlog alone. The chief goes
last. For victims that are its own it goes first, on a second paper, so that it owes them what they
would wait without the others. Where several weigh alike, none is singled out: they go last as one.
"""

import heapq
from typing import NamedTuple

import numpy as np

from everytoken.explain.account import LEAST_WAIT_S
from everytoken.explain.curve import Bools, Curve, Floats, Ints, places_of, ratio, sum_by
from everytoken.explain.holders import by_step, cache_weights
from everytoken.explain.preemptions import preemptors
from everytoken.store.ranks import LIMITS, Rank

_DUST_S = 1e-6
_LEAST_QUEUE_S = 0.1
_PEER, _CROWD = 1 / 3, 3  # of the largest backlog alone; so many peers, with the largest


def _delays_s(rank: Rank, readers: Ints) -> Floats:
    """All of each stay that was neither a step's pace nor its own reading."""
    steps, reads, decodes, size = rank.steps, rank.reads, rank.decodes, len(rank.stays)
    paces_s = by_step(steps, steps["pace_share"]).area(decodes["start"], decodes["end"])
    read_s = (reads["share"] + steps["pace_share"][reads["step"]]) * steps["seconds"][reads["step"]]
    is_own = (readers >= 0) & ~reads["is_again"]
    own_s = sum_by(decodes["stay"], paces_s, size) + sum_by(readers[is_own], read_s[is_own], size)
    delays_s: Floats = rank.stays["left"] - rank.stays["sent"] - own_s
    return delays_s


def _work(rank: Rank, readers: Ints) -> tuple[Floats, Floats]:
    """Of each stay: its seconds, and when it began."""
    steps, reads, holds, size = rank.steps, rank.reads, rank.holds, len(rank.stays)
    pace = {name: steps["pace_share"] * (steps["limit"] == n) for n, name in enumerate(LIMITS)}
    tokens = sum_by(reads["step"], reads["tokens"] * 1.0, len(steps))
    hogged = ratio(pace["tokens"], tokens)[reads["step"]] * reads["tokens"]
    read_s = (reads["share"] + hogged) * steps["seconds"][reads["step"]]
    is_own, again = (readers >= 0) & ~reads["is_again"], np.flatnonzero(reads["is_again"])
    work_s = sum_by(readers[is_own], read_s[is_own], size)
    if len(again):
        read, stays, shares = preemptors(
            rank, numbers=reads["stay"][again], read_at=steps["start"][reads["step"][again]]
        )
        work_s += sum_by(stays, shares * read_s[again[read]], size)
    # While neither runs out, the fuller of the two counts, by how full it is.
    batch = steps["running"] / max(1, rank.places) * pace["places"].any()
    cache = steps["cache"] * pace["cache"].any()
    pace["places"] += pace[""] * batch.clip(max=1) * (batch >= cache)
    pace["cache"] += pace[""] * cache.clip(max=1) * (batch < cache)
    for lost, weights in (
        (pace["places"] + pace["tokens"] * (tokens == 0), np.ones(len(holds))),
        (pace["cache"], cache_weights(rank.stays)[holds["stay"]]),
    ):
        if lost.any():
            held = Curve.of(holds["start"], holds["end"], weights)
            each = Curve.combining(ratio, by_step(steps, lost), held)
            work_s += sum_by(holds["stay"], each.area(holds["start"], holds["end"]) * weights, size)
    began = rank.stays["left"].copy()
    np.minimum.at(began, holds["stay"], holds["start"])
    return work_s, began


def _found_s(arrived: Floats, work_s: Floats) -> Floats:
    """The work that is outstanding when each arrives."""
    idle_s = arrived - (np.cumsum(work_s) - work_s)
    found_s: Floats = np.maximum.accumulate(idle_s) - idle_s
    return found_s


def _weigh_the_tenants(
    arrived: Floats, work_s: Floats, tenants: Ints, *, spell: Ints
) -> tuple[Bools, Bools]:
    """Whether each one's tenant is its spell's chief, and whether it is one of a crowd of peers."""
    order = np.argsort(tenants, kind="stable")
    alone_s = np.zeros(len(order))
    for own in np.split(order, np.flatnonzero(np.diff(tenants[order])) + 1):
        alone_s[own] = _found_s(arrived[own], work_s[own])
    _, firsts, group = np.unique(spell + 1j * tenants, return_index=True, return_inverse=True)
    areas, spell = sum_by(group, work_s * (alone_s + work_s / 2), len(firsts)), spell[firsts]
    order = np.lexsort((-areas, spell))
    largest = order[np.searchsorted(spell[order], spell)]
    is_peer = areas >= _PEER * areas[largest]
    is_crowd = np.bincount(spell, is_peer)[spell] >= _CROWD
    has_others = np.bincount(spell)[spell] > 1
    is_chief = (largest == np.arange(len(spell))) & has_others & ~is_crowd
    return is_chief[group], (is_peer & is_crowd)[group]


class _Turns(NamedTuple):
    stay: Ints
    end: Floats
    seconds: Floats
    cleared: Floats  # when its tenant next had nothing outstanding


def _on_paper(arrived: Floats, work_s: Floats, tenants: Ints, *, places: Ints) -> _Turns:
    """A lower place goes first, whatever is owed."""
    left_s, whose, place_of = work_s.tolist(), tenants.tolist(), places.tolist()
    stacks: dict[int, list[int]] = {}
    owed_s: dict[int, float] = {}
    least: list[tuple[int, float, int]] = []  # an entry that disagrees with `owed_s` is stale
    turns: list[tuple[int, float, float, bool]] = []
    times = arrived.tolist()
    for new, (now, until) in enumerate(zip(times, [*times[1:], np.inf], strict=True)):
        stacks.setdefault(tenant := whose[new], []).append(new)
        owed_s[tenant] = owed_s.get(tenant, 0.0) + left_s[new]
        heapq.heappush(least, (place_of[new], owed_s[tenant], tenant))
        while least and now < until:
            place, known_s, tenant = heapq.heappop(least)
            if known_s != owed_s.get(tenant):
                continue
            top = (stack := stacks[tenant])[-1]
            if now + (seconds := left_s[top]) <= until:
                now += seconds
                stack.pop()
            else:
                now, seconds = until, until - now
                left_s[top] -= seconds
            turns.append((top, now, seconds, not stack))
            if stack:
                owed_s[tenant] -= seconds
                heapq.heappush(least, (place, owed_s[tenant], tenant))
            else:
                del owed_s[tenant]
    columns = np.array(turns).T
    stay, end = columns[0].astype(int), columns[1]
    # These sort by tenant, and then by turn.
    keys = tenants[stay] + 1j * np.arange(len(stay))
    lasts = np.sort(keys[columns[3] > 0])
    return _Turns(stay, end, columns[2], end[lasts[np.searchsorted(lasts, keys)].imag.astype(int)])


class Backlog:
    """One paper. `done_at` has an entry for each of the rank's stays."""

    def __init__(self, turns: _Turns, *, sent: Floats, began: Floats) -> None:
        """`began` is when the engine let each stay in."""
        stays, ends, seconds, cleared = turns
        self.done_at = np.full(len(began), np.inf)
        self.done_at[stays] = -np.inf
        # Those of a tenant that were let in at once ran side by side, so none goes before another.
        has_queued = (began - sent)[stays] >= _LEAST_QUEUE_S
        np.maximum.at(self.done_at, stays, np.where(has_queued, ends, cleared))
        self.was_overdue = self.done_at < began
        # Work that the engine has yet to begin has delayed nobody.
        is_debt = ends > began[stays]
        self._debtor, self._since = stays[is_debt], began[stays[is_debt]]
        self._until, self._debt_s = ends[is_debt], seconds[is_debt]
        self.outstanding_s = Curve.of(self._since, self._until, self._debt_s)

    def outstanding_until(self, stays: Bools) -> float:
        return float(self._until[stays[self._debtor]].max(initial=-np.inf))

    def share_out(self, arrived: Floats, seconds: Floats) -> tuple[Ints, Floats]:
        """Victims' seconds, among the stays that were outstanding when each arrived."""
        order = np.argsort(arrived)
        times = arrived[order]
        each = np.append(0.0, np.cumsum(ratio(seconds[order], self.outstanding_s.at(times))))
        met = np.flatnonzero((self._since <= times[-1]) & (self._until > times[0]))
        until, since = (np.searchsorted(times, edge[met]) for edge in (self._until, self._since))
        stays, places = np.unique(self._debtor[met], return_inverse=True)
        return stays, sum_by(places, (each[until] - each[since]) * self._debt_s[met], len(stays))


class Paper(NamedTuple):
    backlog: Backlog
    victims: Bools  # that go by it
    is_ahead: Bools  # of the chief, so that the room which it held was not the excess


class Backlogs:
    """Its arrays have an entry for each of the rank's stays, as `tenants` has."""

    def __init__(self, rank: Rank, tenants: Ints) -> None:
        self.sent = sent = rank.stays["sent"]
        readers = places_of(rank.reads["stay"], rank.stays["number"])
        delays_s = _delays_s(rank, readers)
        self.due = rank.stays["left"] - delays_s  # had nothing delayed it
        self.lateness: Floats = np.zeros(len(sent))  # the share of its blame that it can pass on
        self.papers: list[Paper] = []
        is_late = delays_s >= LEAST_WAIT_S
        if not is_late.any():
            return
        work_s, began = _work(rank, readers)
        self.lateness = ratio(delays_s * is_late, work_s).clip(max=1)
        # The spells do not depend on the order, so most of a run can be left out.
        stays = np.flatnonzero(work_s > _DUST_S)
        stays = stays[np.argsort(sent[stays], kind="stable")]
        found_s = _found_s(sent[stays], work_s[stays])
        spell = np.cumsum(found_s == 0)
        is_long = np.bincount(spell, found_s >= LEAST_WAIT_S) > 0
        is_kept = (is_long & (np.bincount(spell, is_late[stays]) > 0))[spell]
        if not is_kept.any():
            return
        stays, spell = stays[is_kept], spell[is_kept]
        is_chief, is_peer = _weigh_the_tenants(
            sent[stays], work_s[stays], tenants[stays], spell=spell
        )
        whose = np.where(is_peer, tenants.max() + 1, tenants[stays])
        chiefs = np.full(spell[-1] + 1, tenants.min() - 1)
        chiefs[spell[is_chief]] = whose[is_chief]
        arrived_in = spell[(np.searchsorted(sent[stays], sent, "right") - 1).clip(0)]
        is_chiefs = tenants == chiefs[arrived_in]
        has_chief = np.isin(spell, spell[is_chief])
        is_ahead = np.zeros(len(sent), bool)
        is_ahead[stays] = has_chief & ~is_chief
        for victims, some, places, ahead in (
            (~is_chiefs, np.ones(len(stays), bool), 1 * (is_chief | is_peer), is_ahead),
            (is_chiefs, has_chief, -1 * is_chief, np.zeros_like(is_ahead)),
        ):
            if some.any():
                ours = stays[some]
                turns = _on_paper(sent[ours], work_s[ours], whose[some], places=places[some])
                backlog = Backlog(turns._replace(stay=ours[turns.stay]), sent=sent, began=began)
                self.papers.append(Paper(backlog, victims, ahead))
