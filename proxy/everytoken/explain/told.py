"""Where each request's time went, and who caused its waits, from the steps of one rank.

Between reaching the engine and leaving it, a request is always in one of three states: it decodes,
its prompt is read, or it is left out of the step. One that is in a step loses what others' prompts
add to it. One that is left out loses the rest of the step too, to whoever had what it lacked: the
step's tokens, a place in the batch, or room in the cache.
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
from everytoken.explain.curve import Bools, Curve, Floats, Ints, ratio, sum_by
from everytoken.store.ranks import LIMITS, Rank, Rows

_DECODING, _READING, _LEFT_OUT = range(3)
# The API server's work, before the scheduler has a request and after: longer is unexplained.
_INTAKE_S, _INTAKE_TOKEN_S, _DELIVERY_S = 0.25, 2e-5, 0.25
_HARMLESS_HOLE_S = 0.05
_HOLDING: dict[Kind, Cause] = {"full": "slot", "cache": "cache"}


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
        self._arrived = self._subjects["started_at"]
        self._ended = self._arrived + self._subjects["duration_s"]
        self._readers = owners_of(rank.reads["tag"], evidence_rows)
        self._holders = owners_of(rank.stays["tag"], evidence_rows)[rank.holds["stay"]]
        self._weigh_the_steps()
        self._follow_the_requests()
        self._find_their_other_prompts()
        self._split_their_time()

    def _by_step(self, levels: Floats) -> Curve:
        steps = self._rank.steps
        knots = np.column_stack([steps["start"], steps["end"]]).ravel()
        return Curve(knots, np.column_stack([levels, np.zeros(len(levels))]).ravel())

    def _weigh_the_steps(self) -> None:
        """As shares of each moment."""
        steps, reads, holds = self._rank.steps, self._rank.reads, self._rank.holds
        pace, read = steps["pace_share"].astype(float), steps["read_share"].astype(float)
        tokens = sum_by(reads["step"], reads["tokens"] * 1.0, len(steps))
        lacks = {name: steps["limit"] == code for code, name in enumerate(LIMITS)}
        hogged = pace * (lacks["tokens"] & (tokens > 0))
        self._read, self._hogged = self._by_step(read), self._by_step(hogged)
        self._frozen = self._by_step(np.where(pace + read < 0.999, 1 - pace - read, 0))
        self._hog_shares = ratio(reads["tokens"] * hogged[reads["step"]], tokens[reads["step"]])
        self._is_crowded = lacks["tokens"] & (tokens == 0)
        self._held: dict[Kind, Curve] = {
            "full": self._by_step(pace * (lacks["places"] | self._is_crowded)),
            "cache": self._by_step(pace * lacks["cache"]),
        }
        holding = self._rank.stays[holds["stay"]]
        self._weights: dict[Kind, Floats] = {
            "full": np.ones(len(holds)),
            "cache": 1 + holding["prompt_tokens"] + holding["output_tokens"] / 2,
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

        # An empty span at each one's end closes its last wait.
        owner = np.concatenate([decoder, reader, np.arange(size)])
        start = np.concatenate([decodes["start"], read_in["start"], np.full(size, np.inf)])
        end = np.concatenate([decodes["end"], read_in["end"], np.full(size, np.inf)])
        state = np.repeat([_DECODING, _READING, _DECODING], [len(decoder), len(reader), size])
        own_share = np.concatenate([np.zeros(len(decoder)), own["share"], np.zeros(size)])
        order = np.lexsort((start, owner))
        owner, state, own_share = owner[order], state[order], own_share[order]
        start, end = (
            each[order].clip(self._sent[owner], self._left[owner]) for each in (start, end)
        )
        since = np.where(np.diff(owner, prepend=-1) > 0, self._sent[owner], np.roll(end, 1))

        spans = (np.append(since, start), np.append(start, end))
        kept = spans[1] > spans[0]
        self._start, self._end = spans[0][kept], spans[1][kept]
        self._owner = np.append(owner, owner)[kept]
        self._state = np.append(np.full(len(owner), _LEFT_OUT), state)[kept]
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
        self._other_hog_s = self._hog_shares[others] * met_s * (self._state[span] == _LEFT_OUT)

    def _sum(self, seconds: Floats) -> Floats:
        return sum_by(self._owner, seconds, len(self.rows))

    def _split_their_time(self) -> None:
        start, end, is_late = self._start, self._end, self._is_late
        length, is_out = end - start, self._state == _LEFT_OUT
        other_s = sum_by(self._other_spans, self._other_s, len(start))
        other_hog_s = sum_by(self._other_spans, self._other_hog_s, len(start))
        own_s = self._own_share * length + other_s
        self._behind_s = (self._read.area(start, end) - own_s).clip(0, length)
        self._hogged_s = (self._hogged.area(start, end) * is_out - other_hog_s).clip(0)
        other_s = other_s + other_hog_s
        self._held_s = {kind: held.area(start, end) * is_out for kind, held in self._held.items()}
        self._frozen_s = self._frozen.area(start, end).clip(0, length - self._behind_s)
        waited_s = np.where(is_out, length - self._frozen_s - other_s, self._behind_s).clip(0)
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
                self._sum(worked_s * (self._state == _DECODING)) + delivery_s,
                self._sum(waited_s * is_late),
                client_s,
            ]
        )
        self.paused_s = self._sum(self._held_s["cache"] * is_late)
        self.suffered_s = self._sum(self._behind_s + self._hogged_s + sum(self._held_s.values()))

    @cached_property
    def _per_weight(self) -> dict[Kind, Curve]:
        """What a holder causes to one who is left out, for each unit of its weight."""
        holds = self._rank.holds
        return {
            kind: Curve.combining(
                ratio, held, Curve.of(holds["start"], holds["end"], self._weights[kind])
            )
            for kind, held in self._held.items()
        }

    def _counting(self, spans: Bools) -> Curve:
        return Curve.of(self._start[spans], self._end[spans])

    def _by_reads(self, victims: Bools) -> Floats:
        reads, spans = self._rank.reads, victims[self._owner]
        start, end = (self._rank.steps[edge][reads["step"]] for edge in ("start", "end"))
        subject = self._subject_of_read
        own_s = np.minimum(end, self._left[subject]) - np.maximum(start, self._sent[subject])
        there_s = self._counting(spans).area(start, end)
        there_s -= own_s.clip(0) * (subject >= 0) * victims[subject]
        out_s = self._counting(spans & (self._state == _LEFT_OUT)).area(start, end)
        caused_s: Floats = reads["share"] * there_s.clip(0) + self._hog_shares * out_s
        is_victim = victims[self._sender_of_read[self._other_reads]]
        caused_s[self._other_reads] -= (self._other_s + self._other_hog_s) * is_victim
        return caused_s.clip(0)

    def blame(self, victims: Bools) -> dict[Kind, Blame]:
        by_reads = self._by_reads_to_all if victims.all() else self._by_reads(victims)
        blame: dict[Kind, Blame] = {"prefill": Blame(self._readers, by_reads)}
        holds = self._rank.holds
        left_out = self._counting(victims[self._owner] & (self._state == _LEFT_OUT))
        for kind, held in self._held.items():
            if not self._held_s[kind].any():
                continue
            felt = Curve.combining(np.multiply, left_out, self._per_weight[kind])
            seconds = felt.area(holds["start"], holds["end"]) * self._weights[kind]
            # Those who still hold their place when the steps end have no stay yet.
            all_s = held.area(self._start, self._end) @ (
                victims[self._owner] & (self._state == _LEFT_OUT)
            )
            rest_s = max(0.0, all_s - seconds.sum())
            blame[kind] = Blame(np.append(self._holders, UNTRACED), np.append(seconds, rest_s))
        return blame

    def charges(self, victim: int) -> list[Charge]:
        steps, reads, holds = self._rank.steps, self._rank.reads, self._rank.holds
        charges = []
        for span in np.flatnonzero(self._owner == victim):
            since, until = self._start[span], self._end[span]
            part: Part = "stalled" if self._is_late[span] else "queue"
            is_out = self._state[span] == _LEFT_OUT
            first = np.searchsorted(steps["end"], since, side="right")
            bounds = np.searchsorted(reads["step"], [first, np.searchsorted(steps["start"], until)])
            for at in range(*bounds):
                if self._sender_of_read[at] == victim:
                    continue
                read, step = reads[at], steps[reads["step"][at]]
                start, end = max(since, step["start"]), min(until, step["end"])
                share = read["share"] + self._hog_shares[at] * is_out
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
            for kind, cause in _HOLDING.items():
                if self._held_s[kind][span] > 0:
                    there = np.flatnonzero((holds["start"] < until) & (holds["end"] > since))
                    starts = np.maximum(holds["start"][there], since)
                    ends = np.minimum(holds["end"][there], until)
                    seconds = self._per_weight[kind].area(starts, ends) * self._weights[kind][there]
                    held = zip(self._holders[there], starts, ends, seconds, strict=True)
                    charges += [
                        Charge(int(holder), part, cause, float(start), float(end), float(its_s))
                        for holder, start, end, its_s in held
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
        read_s = (reads["share"] + self._hog_shares) * self._rank.steps["seconds"][reads["step"]]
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
        counts = (np.searchsorted(freezes["start"], self._end[met]) - firsts).clip(0)
        span = np.repeat(met, counts)
        freeze = freezes[
            np.arange(len(span)) + np.repeat(firsts - np.cumsum(counts) + counts, counts)
        ]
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
        is_out, steps = self._state == _LEFT_OUT, self._rank.steps
        is_queued = is_out | ~self._is_late
        is_stream = self._subjects["chunks"][self._owner] > 1
        queued_s, hogged_s = float(self._behind_s @ is_queued), float(self._hogged_s.sum())
        is_starved = hogged_s > queued_s
        crowded = self._by_step(steps["pace_share"] * self._is_crowded)
        long_steps = self._long_steps()
        return Symptoms(
            queued_s=0.0 if is_starved else queued_s + hogged_s,
            stalled_s=float(self._behind_s @ (is_stream & ~is_queued)),
            starved_s=queued_s + hogged_s if is_starved else 0.0,
            long_s=long_steps.harm_s if long_steps else 0.0,
            crowded_s=float(crowded.area(self._start, self._end) @ is_out),
            long_steps=long_steps,
        )
