"""Passes the slowness of a larger batch on to those whose delays made it larger.

Requests that come during a stall all decode together after it, and so more slowly. On paper, each
decodes from when it would have, had it waited for nothing. What it took beyond that is its *loss*.
Those that would have shared their steps anyway lose nothing.

A batch is larger than on paper only while some of it *overstay*. So a loss goes to the prompts that
delayed those, directly or by earlier bunching. In a backlog it goes the way of the request's wait.
What leads back to neither, as after a freeze, stays the engine's pace.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from everytoken.explain.backlog import Backlogs, Line
from everytoken.explain.curve import Bools, Curve, Floats, Ints, pairs, places_of, ratio, sum_by
from everytoken.explain.replay import decoded_until
from everytoken.explain.told_work import Clock, reading_s
from everytoken.store.ranks import Rank, Rows

_LEAST_SLOWDOWN = 1.01  # of the slowest size of batch, beside the fastest
_GENERATIONS = 4  # of bunching that bunching caused
_DUST_S = 1e-4
_TAIL = 0.025  # of a loss, on each side of the time that is given for it


def _paces_by_size(steps: Rows, *, largest: int) -> Floats:
    """How many times as long a step takes to decode 0, 1, 2... requests.

    Each request more adds the median of what it added between neighbouring steps. Steps far apart
    would mislead: whatever slows an engine for a while also makes its batch larger.
    """
    pace_s = steps["pace_share"] * steps["seconds"]
    is_plain = (steps["read_share"] == 0) & (pace_s > 0) & (steps["count"] > 0)
    is_plain &= steps["decoding"] > 0
    sizes, counts = steps["decoding"][is_plain].clip(0, largest), steps["count"][is_plain]
    grown = np.diff(sizes)
    at = np.flatnonzero(grown)
    rises = np.diff(np.log(pace_s[is_plain] / counts))[at] / grown[at]
    weights = np.minimum(counts[at], counts[at + 1]) / np.abs(grown[at])
    smaller, larger = np.minimum(sizes[at], sizes[at + 1]), np.maximum(sizes[at], sizes[at + 1])
    order = np.argsort(rises)
    change, size = pairs(smaller[order], larger[order])
    change = order[change[np.argsort(size, kind="stable")]]
    totals = sum_by(np.sort(size), weights[change], 0)
    middles = np.cumsum(weights[change]).searchsorted(np.cumsum(totals) - totals / 2)
    most = np.log1p(1 / np.arange(len(totals)).clip(1))  # as if each had a step of its own
    rises = (rises[change[middles]] * (totals > 0)).clip(-most, most)
    paces: Floats = np.exp(np.append(0, np.cumsum(rises)))
    return paces


class _Decoders(NamedTuple):
    """The stays that decoded. The first three are on a clock that a larger batch slows."""

    start: Floats
    overstays: Floats
    end: Floats
    waited_s: Floats
    lost_s: Floats

    def crowd(self) -> Curve:
        """Each overstayer counts for the steps that it shared with one, times how late it is."""
        return Curve.of(self.overstays, self.end, self.waited_s + self.lost_s)


def _when_lost(decoders: _Decoders, clock: Clock) -> Floats:
    """From when to when each that lost time decoded beside those that overstayed."""
    crowd, lost = decoders.crowd(), decoders.lost_s > _DUST_S
    start, overstays, end, waited_s, lost_s = (column[lost] for column in decoders)
    before, met = crowd.area_until(start), crowd.area(start, end)
    others = met - (end - overstays) * (waited_s + lost_s)  # it ends as one of the crowd

    def edge(share: float, whole: Floats) -> Floats:
        early = crowd.reaching(before + share * others)
        found = np.where(early <= overstays, early, crowd.reaching(before + share * met))
        return clock.reaching(np.where(others > _DUST_S, found.clip(start, end), whole))

    return np.column_stack([edge(_TAIL, start), edge(1 - _TAIL, end)])


def _on_paper(rank: Rank, stays: Ints, *, paces: Floats, own_s: Floats) -> tuple[_Decoders, Clock]:
    """`own_s` is the length of each one's own prefill."""
    steps, decodes = rank.steps, rank.decodes
    decoder, firsts = stays.searchsorted(decodes["stay"]), decodes["stay"].searchsorted(stays)
    # Only known stays count, and work is measured by time. So with no waits the paper is exact,
    # even if the engine's speed swings.
    middles = steps["end"] - steps["seconds"] / 2
    sizes = np.sort(decodes["start"]).searchsorted(middles)
    sizes -= np.sort(decodes["end"]).searchsorted(middles)
    pace_s = steps["pace_share"] * steps["seconds"]
    took_s = sum_by(decoder, Clock(steps, pace_s).area(decodes["start"], decodes["end"]), 0)
    clock = Clock(steps, pace_s / paces.take(sizes, mode="clip"))
    work = sum_by(decoder, clock.area(decodes["start"], decodes["end"]), 0)
    due = rank.stays["sent"][stays] + own_s
    ended = decoded_until(due, work, paces=paces)
    start, end = decodes["start"][firsts], np.maximum.reduceat(decodes["end"], firsts)
    decoders = _Decoders(
        start=clock.at(start),
        overstays=clock.at(ended.clip(start, end)),
        end=clock.at(end),
        waited_s=(end - due - took_s).clip(0),
        lost_s=(took_s - (ended - due)).clip(0),
    )
    return decoders, clock


def _traced(decoders: _Decoders, *, behind_s: Floats, ends: list[Floats]) -> list[Floats]:
    """The share of each one's loss that leads back to prompts, and the mean `ends` of those.

    `behind_s` is how long each waited for prompts, and `ends` are where those lie on their line.
    """
    start, overstays, end, _, lost_s = decoders
    met = decoders.crowd().area(start, end)
    met[met < _DUST_S] = 0
    found = []
    for values in (np.ones(1), *ends):
        mean: Floats = np.zeros(len(start))
        for _ in range(_GENERATIONS):
            weights = behind_s * values + lost_s * mean
            mean = ratio(Curve.of(overstays, end, weights).area(start, end), met)
        found.append(mean)
    return [found[0].clip(max=1), *(ratio(each, found[0]) for each in found[1:])]


class Bunching:
    """Of one rank. Its arrays are for `stays`, which are those that lost time."""

    def __init__(self, rank: Rank) -> None:
        self.stays: Ints = np.zeros(0, int)
        steps, reads = rank.steps, rank.reads
        paces = _paces_by_size(steps, largest=len(rank.decodes))
        if paces.max() < _LEAST_SLOWDOWN * paces.min():
            return
        stays = np.unique(rank.decodes["stay"])
        readers = places_of(reads["stay"], rank.stays["number"])

        def of_own(seconds: Floats) -> Floats:
            own_s: Floats = sum_by(readers + 1, seconds, len(rank.stays) + 1)[stays + 1]
            return own_s

        own_s = (reads["share"] + steps["pace_share"][reads["step"]]) * ~reads["is_again"]
        own_s = of_own(own_s * steps["seconds"][reads["step"]])
        decoders, clock = _on_paper(rank, stays, paces=paces, own_s=own_s)
        self.spans = _when_lost(decoders, clock)
        del clock

        read_s = np.add(*reading_s(rank))
        self.prompts = Line(readers, np.append(0.0, np.cumsum(read_s)))
        lag = Clock(steps, sum_by(reads["step"], read_s, len(steps)))
        ends = [lag.at(rank.stays[edge][stays]) for edge in ("sent", "left")]
        behind_s = (ends[1] - ends[0] - of_own(read_s)).clip(0, decoders.waited_s)
        del own_s, read_s, lag
        share, since, until = _traced(decoders, behind_s=behind_s, ends=ends)
        until = np.minimum(until, ends[1])  # what came after it had left did it no harm
        share *= until - since > _DUST_S
        lost = decoders.lost_s > _DUST_S
        self.stays, self.lost_s, self.share = stays[lost], decoders.lost_s[lost], share[lost]
        self.since, self.until = since[lost].clip(0), until[lost]

    def owed_by(self, stays: Bools) -> Ints:
        """The stays whose losses may be blamed on these."""
        if not len(self.stays):
            return self.stays
        prompts = self.prompts
        theirs = np.flatnonzero(np.append(stays, False)[prompts.stay])
        since, until = prompts.edges[theirs], prompts.edges[theirs + 1]
        is_met = since.searchsorted(self.until) > until.searchsorted(self.since, "right")
        return self.stays[is_met & (self.share > 0)]


class Owed(NamedTuple):
    """Each of `seconds` is due to a subject from those who lie between two ends of the line."""

    line: Line
    subject: Ints
    since: Floats
    until: Floats
    seconds: Floats

    def share_out(self, is_chosen: Bools) -> tuple[Ints, Floats]:
        some = is_chosen[self.subject]
        if not some.any():
            return np.zeros(0, int), np.zeros(0)
        return self.line.share_out(self.since[some], self.until[some], self.seconds[some])


class Bunched:
    """For the `subjects` of an account, which are stays. None loses more than its `most_s`."""

    def __init__(
        self, bunching: Bunching, backlogs: Backlogs, *, subjects: Ints, most_s: Floats
    ) -> None:
        self.seconds: Floats = np.zeros(len(subjects))
        self.spans: Floats = np.zeros((len(subjects), 2))
        self._debts: list[Owed] = []
        self._own_stays: Ints = np.zeros(0, int)
        self._own_subjects: Ints = np.zeros(0, int)
        self._own_s: Floats = np.zeros(0)
        found = places_of(subjects, bunching.stays)
        if not len(subject := np.flatnonzero(found >= 0)):
            return
        found = found[subject]
        self.spans[subject] = bunching.spans[found]
        lost_s = np.minimum(bunching.lost_s[found], most_s[subject])
        since, until = bunching.since[found], bunching.until[found]

        victims = places_of(subjects[subject], backlogs.victims)
        if len(queued := np.flatnonzero(victims >= 0)):
            victims = victims[queued]
            delay_s = backlogs.delay_s[victims]
            first, last = backlogs.owing(victims, most_s=delay_s[:, None])
            saved_s = backlogs.saved_s[victims] * (last - first > _DUST_S)
            # A short wait of its own says little about those who waited longer.
            whole_s = np.max([delay_s, saved_s.sum(axis=1), (until - since)[queued]], axis=0)
            owed_s = saved_s * ratio(lost_s[queued], whole_s)[:, None]
            lost_s[queued] -= owed_s.sum(axis=1)
            at = np.nonzero(owed_s)
            debtor = subject[queued[at[0]]]
            self._debts.append(Owed(backlogs.debts.line, debtor, first[at], last[at], owed_s[at]))

        lost_s *= bunching.share[found]
        if (some := lost_s > _DUST_S).any():
            owed = Owed(bunching.prompts, subject[some], since[some], until[some], lost_s[some])
            self._debts.append(owed)
            self._spare_their_own(owed, subjects, owners=backlogs.owners)
        for owed in self._debts:
            self.seconds += sum_by(owed.subject, owed.seconds, len(subjects))
        self.seconds -= sum_by(self._own_subjects, self._own_s, len(subjects))
        self.seconds = self.seconds.clip(0)

    def _spare_their_own(self, owed: Owed, subjects: Ints, *, owners: Ints) -> None:
        """A request whose own prompt bunched the others is not its own culprit."""
        line = owed.line.between(owed.since.min(), owed.until.max())
        whose = places_of(owners[line.stay], owners[subjects[owed.subject]])
        at = np.flatnonzero((whose >= 0) & (line.stay >= 0))
        since, until, seconds = (each[whose[at]] for each in (owed.since, owed.until, owed.seconds))
        within = np.minimum(until, line.edges[at + 1]) - np.maximum(since, line.edges[at])
        self._own_stays, self._own_subjects = line.stay[at], owed.subject[whose[at]]
        self._own_s = seconds * within.clip(0) / (until - since)

    def passed(self, is_chosen: Bools) -> Iterator[tuple[Ints, Floats]]:
        """Stays, or -1, and what each caused those subjects. A stay's entries must be summed."""
        yield from (owed.share_out(is_chosen) for owed in self._debts)
        own = is_chosen[self._own_subjects]
        yield self._own_stays[own], -self._own_s[own]
