"""Where each request's time went, and who caused its waits, from the steps of one rank.

Between reaching the engine and leaving it, a request is always in one of four states: it decodes,
its prompt is read, it has a place but the step passes it over, or it is kept out of the batch. One
that is in a step loses what others' prompts add to it. The other two lose the rest of the step too,
to whoever had what they lacked: the step's tokens, a place in the batch, or room in the cache.
"""

from functools import cached_property

import numpy as np

from everytoken.explain.account import (
    BYPASSED,
    LEAST_FREEZE_S,
    LEAST_WAIT_S,
    UNTRACED,
    Blame,
    Cause,
    Charge,
    Kind,
    LongSteps,
    Part,
    Prefills,
    Symptoms,
    Waits,
)
from everytoken.explain.curve import Bools, Curve, Floats, Ints, pairs, ratio, sum_by
from everytoken.explain.holders import Holders, Spans
from everytoken.store.ranks import LIMITS, Rank, Rows

_DECODING, _READING, _PASSED_OVER, _KEPT_OUT = range(4)
_OUT = (_PASSED_OVER, _KEPT_OUT)
# The API server's work, before the scheduler has a request and after: longer is unexplained.
_INTAKE_S, _INTAKE_TOKEN_S, _DELIVERY_S = 0.25, 2e-5, 0.25
_HARMLESS_HOLE_S = 0.05
_HOLDING: dict[Kind, Cause] = {"full": "slot", "cache": "cache", "decode": "decode"}


def places_of(wanted: Ints, among: Ints) -> Ints:
    """Where each is, or -1."""
    if not len(among):
        return np.full(len(wanted), -1)
    order = np.argsort(among, kind="stable")
    places = order[np.searchsorted(among, wanted, sorter=order).clip(max=len(among) - 1)]
    return np.where(among[places] == wanted, places, -1)


def owners_of(tags: Ints, rows: Rows) -> Ints:
    found = places_of(tags, rows["tag"])
    return np.where(tags == 0, BYPASSED, np.where(found < 0, UNTRACED, found))


def are_whole(rank: Rank) -> Bools:
    """The stays of which no step is missing."""
    stays, holes = rank.stays, rank.holes
    limits = (stays["sent"].min(initial=np.inf), stays["left"].max(initial=-np.inf))
    if not len(stays):
        return np.zeros(0, bool)
    missing = Curve.of(holes["start"].clip(*limits), holes["end"].clip(*limits))
    return missing.area(stays["sent"], stays["left"]) < _HARMLESS_HOLE_S


class Told:
    """An `Account`. Each of `rows` is explained by the one of the rank's `stays` beside it."""

    is_told = True

    def __init__(self, rank: Rank, evidence_rows: Rows, *, rows: Ints, stays: Ints) -> None:
        self.rank: int | None = rank.rank
        self.rows = rows
        self._rank, self._stays = rank, stays
        self._subjects = evidence_rows[rows]
        self._arrived = self._subjects["started_at"] + self._subjects["upload_s"]
        self._ended = self._subjects["started_at"] + self._subjects["duration_s"]
        self._readers = owners_of(rank.reads["tag"], evidence_rows)
        self._weigh_the_steps()
        self._follow_the_requests()
        self._find_their_other_prompts()
        self._find_the_holders(owners_of(rank.stays["tag"], evidence_rows))
        self._split_their_time()

    def _by_step(self, levels: Floats) -> Curve:
        steps = self._rank.steps
        knots = np.column_stack([steps["start"], steps["end"]]).ravel()
        return Curve(knots, np.column_stack([levels, np.zeros(len(levels))]).ravel())

    def _weigh_the_steps(self) -> None:
        """As shares of each moment."""
        steps, reads = self._rank.steps, self._rank.reads
        pace, read = steps["pace_share"].astype(float), steps["read_share"].astype(float)
        tokens = sum_by(reads["step"], reads["tokens"] * 1.0, len(steps))
        self._read = self._by_step(read)
        self._frozen = self._by_step(np.where(pace + read < 0.999, 1 - pace - read, 0))
        lost = {name: pace * (steps["limit"] == code) for code, name in enumerate(LIMITS)}
        served = steps["decoding"] + np.bincount(reads["step"], minlength=len(steps))
        # One that has a place can lack only tokens, whatever keeps others out.
        starved = {_PASSED_OVER: pace * (steps["running"] > served), _KEPT_OUT: lost["tokens"]}
        of_tokens = ratio(reads["tokens"] * 1.0, tokens[reads["step"]])
        self._hogged = {state: self._by_step(starved[state] * (tokens > 0)) for state in _OUT}
        self._hog_shares = {state: starved[state][reads["step"]] * of_tokens for state in _OUT}
        self._lost: dict[tuple[Kind, int], Floats] = {
            ("full", _KEPT_OUT): lost["places"],
            ("cache", _KEPT_OUT): lost["cache"],
            **{("decode", state): starved[state] * (tokens == 0) for state in _OUT},
        }

    def _follow_the_requests(self) -> None:
        """Cut each one's stay into spans of one state."""
        rank, size = self._rank, len(self.rows)
        stays, reads = rank.stays[self._stays], rank.reads
        self._sent = stays["sent"].clip(self._arrived, self._ended)
        self._left = stays["left"].clip(self._sent, self._ended)
        decoder = places_of(rank.decodes["stay"], self._stays)
        self._subject_of_read = reader = places_of(reads["stay"], stays["number"])
        decodes, own = rank.decodes[decoder >= 0], reads[reader >= 0]
        decoder, reader, read_in = (
            decoder[decoder >= 0],
            reader[reader >= 0],
            rank.steps[own["step"]],
        )

        # An empty span closes a wait: one where it was preempted, and one at its end.
        preempted = rank.holds[rank.holds["end"] < rank.stays["left"][rank.holds["stay"]]]
        loser = places_of(preempted["stay"], self._stays)
        closes = np.append(preempted["end"][loser >= 0], np.full(size, np.inf))
        owner = np.concatenate([decoder, reader, loser[loser >= 0], np.arange(size)])
        start = np.concatenate([decodes["start"], read_in["start"], closes])
        end = np.concatenate([decodes["end"], read_in["end"], closes])
        state = np.repeat(
            [_DECODING, _READING, _KEPT_OUT], [len(decoder), len(reader), len(closes)]
        )
        own_share = np.concatenate([np.zeros(len(decoder)), own["share"], np.zeros(len(closes))])
        order = np.lexsort((start, owner))
        owner, state, own_share = owner[order], state[order], own_share[order]
        start, end = (
            each[order].clip(self._sent[owner], self._left[owner]) for each in (start, end)
        )
        since = np.where(np.diff(owner, prepend=-1) > 0, self._sent[owner], np.roll(end, 1))
        before = np.where(np.roll(state, 1) == _KEPT_OUT, _KEPT_OUT, _PASSED_OVER)

        spans = (np.append(since, start), np.append(start, end))
        kept = spans[1] > spans[0]
        self._start, self._end = spans[0][kept], spans[1][kept]
        self._owner = np.append(owner, owner)[kept]
        self._state = np.append(before, state)[kept]
        self._own_share = np.append(np.zeros(len(owner)), own_share)[kept]
        # Its first token came from its last read before it decoded.
        answered = np.where(stays["output_tokens"] > 0, self._sent, np.inf)
        decoded = np.full(size, np.inf)
        np.minimum.at(decoded, decoder, decodes["start"])
        is_before = read_in["start"] < decoded[reader]
        np.maximum.at(answered, reader[is_before], read_in["end"][is_before])
        self._is_late = self._start >= answered[self._owner]

    def _find_their_other_prompts(self) -> None:
        """A request's further choices and prompts have stays too. Those reads are its own work."""
        reads = self._rank.reads
        self._sender_of_read = sender = places_of(self._readers, self.rows)
        self._other_reads = others = np.flatnonzero((sender >= 0) & (self._subject_of_read < 0))
        if not (len(others) and len(self._owner)):
            self._other_reads = self._other_spans = others[:0]
            self._other_s = self._other_hog_s = np.zeros(0)
            return
        step = self._rank.steps[reads["step"][others]]
        keys = self._owner + 1j * self._start  # these sort by owner, and then by time
        order = np.argsort(keys)
        span = order[np.searchsorted(keys[order], sender[others] + 1j * step["end"]) - 1]
        since = np.maximum(step["start"], self._start[span])
        met_s = (np.minimum(step["end"], self._end[span]) - since).clip(0)
        met_s *= self._owner[span] == sender[others]
        self._other_spans, self._other_s = span, reads["share"][others] * met_s
        shares = [self._hog_shares[out][others] * (self._state[span] == out) for out in _OUT]
        self._other_hog_s = np.add(*shares) * met_s

    def _find_the_holders(self, owner_of_stay: Ints) -> None:
        waits = Spans(self.rows[self._owner], self._start, self._end)
        self._holders: list[tuple[Kind, Holders]] = []
        for (kind, state), lost in self._lost.items():
            if not lost.any():
                continue
            held = self._rank.decodes if kind == "decode" else self._rank.holds
            weights = np.ones(len(held))
            if kind == "cache":
                stays = self._rank.stays[held["stay"]]
                weights += stays["prompt_tokens"] + stays["output_tokens"] / 2
            holders = Holders(
                self._by_step(lost),
                waits=waits,
                is_waiting=self._state == state,
                holds=Spans(owner_of_stay[held["stay"]], held["start"], held["end"]),
                weights=weights,
            )
            self._holders.append((kind, holders))

    def _sum(self, seconds: Floats) -> Floats:
        return sum_by(self._owner, seconds, len(self.rows))

    def _split_their_time(self) -> None:
        start, end, is_late = self._start, self._end, self._is_late
        length, is_out = end - start, self._state >= _PASSED_OVER
        other_s = sum_by(self._other_spans, self._other_s, len(start))
        other_hog_s = sum_by(self._other_spans, self._other_hog_s, len(start))
        own_s = self._own_share * length + other_s
        self._behind_s = (self._read.area(start, end) - own_s).clip(0, length)
        hogged_s = [self._hogged[out].area(start, end) * (self._state == out) for out in _OUT]
        self._hogged_s = (np.add(*hogged_s) - other_hog_s).clip(0)
        other_s = other_s + other_hog_s
        self._held_s = {kind: np.zeros(len(start)) for kind in _HOLDING}
        own_hold_s = np.zeros(len(start))
        for kind, holders in self._holders:
            self._held_s[kind] += holders.held_s
            own_hold_s += holders.own_s
        self._frozen_s = self._frozen.area(start, end).clip(0, length - self._behind_s)
        idle_s = length - self._frozen_s - other_s - own_hold_s
        waited_s = np.where(is_out, idle_s, self._behind_s).clip(0)
        worked_s = length - self._frozen_s - waited_s - other_s

        tokens = self._rank.stays["prompt_tokens"][self._stays]
        intake_s = np.minimum(self._sent - self._arrived, _INTAKE_S + _INTAKE_TOKEN_S * tokens)
        after_s = self._ended - self._left
        client_s = np.minimum(after_s, self._subjects["held_back_s"])
        delivery_s = np.minimum(after_s - client_s, _DELIVERY_S)
        self.parts = np.column_stack(
            [
                self._sum(waited_s * ~is_late),
                self._sum(worked_s * (self._state == _READING) + other_s) + intake_s,
                self._sum(worked_s * (self._state != _READING)) + delivery_s,
                self._sum(waited_s * is_late),
                self._subjects["upload_s"] + client_s,
            ]
        )
        self.paused_s = self._sum(self._held_s["cache"] * is_late)
        self.suffered_s = self._sum(self._behind_s + self._hogged_s + sum(self._held_s.values()))

    def _counting(self, spans: Bools) -> Curve:
        return Curve.of(self._start[spans], self._end[spans])

    def _by_reads(self, victims: Bools) -> Floats:
        reads, spans = self._rank.reads, victims[self._owner]
        start, end = (self._rank.steps[edge][reads["step"]] for edge in ("start", "end"))
        subject = self._subject_of_read
        own_s = np.minimum(end, self._left[subject]) - np.maximum(start, self._sent[subject])
        there_s = self._counting(spans).area(start, end)
        there_s -= own_s.clip(0) * (subject >= 0) * victims[subject]
        caused_s: Floats = reads["share"] * there_s.clip(0)
        for out, shares in self._hog_shares.items():
            if shares.any():
                caused_s += shares * self._counting(spans & (self._state == out)).area(start, end)
        is_victim = victims[self._sender_of_read[self._other_reads]]
        caused_s[self._other_reads] -= (self._other_s + self._other_hog_s) * is_victim
        return caused_s.clip(0)

    def blame(self, victims: Bools) -> dict[Kind, Blame]:
        by_reads = self._by_reads_to_all if victims.all() else self._by_reads(victims)
        blame: dict[Kind, Blame] = {"prefill": Blame(self._readers, by_reads)}
        for kind, holders in self._holders:
            if holders.held_s.any():
                culprit, seconds = holders.blame(victims[self._owner])
                if old := blame.get(kind):
                    culprit, seconds = (
                        np.append(old.culprit, culprit),
                        np.append(old.seconds, seconds),
                    )
                blame[kind] = Blame(culprit, seconds)
        return blame

    def charges(self, victim: int) -> list[Charge]:
        steps, reads = self._rank.steps, self._rank.reads
        charges = []
        for span in np.flatnonzero(self._owner == victim).tolist():
            since, until = self._start[span], self._end[span]
            part: Part = "stalled" if self._is_late[span] else "queue"
            hog_shares = self._hog_shares.get(self._state[span])
            first = np.searchsorted(steps["end"], since, side="right")
            bounds = np.searchsorted(reads["step"], [first, np.searchsorted(steps["start"], until)])
            for at in range(*bounds):
                if self._sender_of_read[at] == victim:
                    continue
                read, step = reads[at], steps[reads["step"][at]]
                start, end = max(since, step["start"]), min(until, step["end"])
                share = read["share"] + (0.0 if hog_shares is None else hog_shares[at])
                charges.append(
                    Charge(
                        culprit=int(self._readers[at]),
                        part=part,
                        cause="recompute" if read["is_again"] else "prefill",
                        start=float(start),
                        end=float(end),
                        seconds=float((end - start) * share),
                    )
                )
            charges += [
                Charge(holder, part, _HOLDING[kind], *when_and_seconds)
                for kind, holders in self._holders
                for holder, *when_and_seconds in holders.charges(span)
            ]
        return charges

    @cached_property
    def _prompts(self) -> tuple[Ints, Ints, Bools]:
        """Each one's first read, each read's prompt, and whether each took long."""
        reads = self._rank.reads
        # A prompt that is read again after a preemption is another event.
        _, firsts, prompt = np.unique(
            2 * reads["stay"] + reads["is_again"], return_index=True, return_inverse=True
        )
        shares = reads["share"] + np.maximum(*self._hog_shares.values())
        read_s = shares * self._rank.steps["seconds"][reads["step"]]
        return firsts, prompt, sum_by(prompt, read_s, len(firsts)) >= LEAST_WAIT_S

    @cached_property
    def _by_reads_to_all(self) -> Floats:
        return self._by_reads(np.ones(len(self.rows), bool))

    def prefills(self) -> Prefills:
        read_in = self._rank.steps[self._rank.reads["step"]]
        firsts, prompt, is_long = self._prompts
        size = len(firsts)
        start, end = read_in["start"][firsts], np.zeros(size)
        np.maximum.at(end, prompt, read_in["end"])
        delay_s = sum_by(prompt, self._by_reads_to_all, size)
        victims = np.searchsorted(np.sort(self._sent), end)
        victims -= np.searchsorted(np.sort(self._left), start, side="right")
        victims -= self._sender_of_read[firsts] >= 0
        found = is_long & (delay_s >= LEAST_WAIT_S)
        return Prefills(
            culprit=self._readers[firsts][found],
            start=start[found],
            end=end[found],
            victims=victims[found].clip(1),
            delay_s=delay_s[found],
        )

    def waits(self) -> dict[Kind, Waits]:
        victim = self.rows[self._owner]
        waits: dict[Kind, Waits] = {}
        for kind, held_s in self._held_s.items():
            found = held_s >= LEAST_WAIT_S
            waits[kind] = Waits(victim[found], self._start[found], self._end[found], held_s[found])
        steps = self._rank.steps
        frozen_s = self._frozen.area(steps["start"], steps["end"])
        freezes = steps[frozen_s >= LEAST_FREEZE_S]
        met = np.flatnonzero(self._frozen_s > 0)
        firsts = np.searchsorted(freezes["end"], self._start[met], side="right")
        of_met, of_freezes = pairs(firsts, np.searchsorted(freezes["start"], self._end[met]))
        span, freeze = met[of_met], freezes[of_freezes]
        start = np.maximum(freeze["start"], self._start[span])
        end = np.minimum(freeze["end"], self._end[span])
        waits["freeze"] = Waits(victim[span], start, end, self._frozen.area(start, end))
        return waits

    def _long_steps(self) -> LongSteps | None:
        reads = self._rank.reads
        _, prompt, is_long = self._prompts
        if not len(long := np.flatnonzero(is_long[prompt])):
            return None
        long = long[np.argsort(reads["tokens"][long])]
        harm_s = np.cumsum(self._by_reads_to_all[long])
        read = reads[long[np.searchsorted(harm_s, harm_s[-1] / 2)]]
        step = self._rank.steps[read["step"]]
        return LongSteps(
            harm_s=float(harm_s[-1]),
            tokens=int(read["tokens"]),
            seconds=float(step["seconds"]),
            pace_s=float(step["seconds"] * step["pace_share"]),
            is_paced=bool(step["is_paced"]),
        )

    def symptoms(self) -> Symptoms:
        is_queued = (self._state >= _PASSED_OVER) | ~self._is_late
        is_stream = self._subjects["chunks"][self._owner] > 1
        queued_s, hogged_s = float(self._behind_s @ is_queued), float(self._hogged_s.sum())
        is_starved = hogged_s > queued_s
        is_paced = self._rank.steps["is_paced"].any()  # then the gap, not the budget, was used up
        long_steps = self._long_steps()
        return Symptoms(
            queued_s=0.0 if is_starved else queued_s + hogged_s,
            stalled_s=float(self._behind_s @ (is_stream & ~is_queued)),
            starved_s=queued_s + hogged_s if is_starved else 0.0,
            long_s=long_steps.harm_s if long_steps else 0.0,
            crowded_s=0.0 if is_paced else float(self._held_s["decode"].sum()),
            long_steps=long_steps,
        )
