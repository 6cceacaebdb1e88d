"""Where each request's time went, and who caused its waits, from the steps of one rank.

Between reaching the engine and leaving it, a request is always in one of four states: it decodes,
its prompt is read, it has a place but the step passes it over, or it is kept out of the batch. One
that is in a step loses what others' prompts add to it. The other two lose the rest of the step too,
to whoever had what they lacked: the step's tokens, a place in the batch, or room in the cache.
Some of that blame then moves on: see `passing` and `preemptions`.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from everytoken.explain.account import (
    LEAST_FREEZE_S,
    LEAST_WAIT_S,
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
from everytoken.explain.curve import Bools, Curve, Floats, Ints, pairs, places_of, ratio, sum_by
from everytoken.explain.history import History, owners_of
from everytoken.explain.holders import Holders, Spans, by_step, cache_weights
from everytoken.explain.passing import Claims, Passed, Passing, Victims
from everytoken.explain.preemptions import preemptors
from everytoken.store.ranks import LIMITS, Rows

_DECODING, _READING, _PASSED_OVER, _KEPT_OUT = range(4)
_OUT = (_PASSED_OVER, _KEPT_OUT)
# The API server's work, before the scheduler has a request and after: longer is unexplained.
_INTAKE_S, _INTAKE_TOKEN_S, _DELIVERY_S = 0.25, 2e-5, 0.25
_HOLDING: dict[Kind, Cause] = {"full": "slot", "cache": "cache", "decode": "decode"}


class _Holding(NamedTuple):
    cause: Cause
    holders: Holders
    claims: Claims


class Told:
    """An `Account`. Each of `rows` is explained by the one of the rank's `stays` beside it."""

    is_told = True

    def __init__(self, history: History, evidence_rows: Rows, *, rows: Ints, stays: Ints) -> None:
        rank, kept = history.rank.around(stays)
        self.rank: int | None = rank.rank
        self.rows, self._whole_stays = rows, stays
        self._history, self._rank, self._stays = history, rank, np.searchsorted(kept, stays)
        self._subjects = evidence_rows[rows]
        self._arrived = self._subjects["started_at"] + self._subjects["upload_s"]
        self._ended = self._subjects["started_at"] + self._subjects["duration_s"]
        self._readers = owners_of(rank.reads["tag"], evidence_rows)
        readers = places_of(rank.reads["stay"], rank.stays["number"])
        self._stay_of_read = np.append(kept, -1)[readers]  # in the whole rank, or -1
        self._weigh_the_steps()
        self._follow_the_requests()
        self._find_their_other_prompts()
        self._find_the_holders(kept)
        self._find_the_preemptors()
        self._split_their_time()

    def _weigh_the_steps(self) -> None:
        """As shares of each moment."""
        steps, reads = self._rank.steps, self._rank.reads
        pace, read = steps["pace_share"].astype(float), steps["read_share"].astype(float)
        tokens = sum_by(reads["step"], reads["tokens"] * 1.0, len(steps))
        # To read a request again is not its own doing, so `_find_the_preemptors` shares that out.
        is_again = reads["is_again"]
        self._shares = reads["share"] * ~is_again
        self._read = by_step(steps, sum_by(reads["step"], self._shares, len(steps)))
        self._frozen = by_step(steps, np.where(pace + read < 0.999, 1 - pace - read, 0))
        lost = {name: pace * (steps["limit"] == code) for code, name in enumerate(LIMITS)}
        served = steps["decoding"] + np.bincount(reads["step"], minlength=len(steps))
        # One that has a place can lack only tokens, whatever keeps others out.
        starved = {_PASSED_OVER: pace * (steps["running"] > served), _KEPT_OUT: lost["tokens"]}
        of_tokens = ratio(reads["tokens"] * 1.0, tokens[reads["step"]])
        hogs = {state: starved[state][reads["step"]] * of_tokens for state in _OUT}
        self._hog_shares = {state: shares * ~is_again for state, shares in hogs.items()}
        self._hogged = {
            state: by_step(steps, sum_by(reads["step"], shares, len(steps)))
            for state, shares in self._hog_shares.items()
        }
        self._again_hog_shares = {state: shares[is_again] for state, shares in hogs.items()}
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
        first_share = own["share"] * ~own["is_again"]
        is_again = np.zeros(len(owner), bool)
        is_again[len(decoder) : len(decoder) + len(reader)] = own["is_again"]
        own_share = np.concatenate([np.zeros(len(decoder)), first_share, np.zeros(len(closes))])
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
        self._is_again = np.append(np.zeros(len(owner), bool), is_again[order])[kept]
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
        self._other_spans, self._other_s = span, self._shares[others] * met_s
        shares = [self._hog_shares[out][others] * (self._state[span] == out) for out in _OUT]
        self._other_hog_s = np.add(*shares) * met_s

    def _find_the_holders(self, kept: Ints) -> None:
        """`kept` are the stretch's stays, as places in the whole rank's."""
        rank, steps = self._rank, self._rank.steps
        self._holdings: list[_Holding] = []
        for (kind, state), lost in self._lost.items():
            if lost.any():
                held = rank.decodes if kind == "decode" else rank.holds
                weights = cache_weights(rank.stays) if kind == "cache" else np.ones(len(kept))
                uses = Spans(kept[held["stay"]], held["start"], held["end"])
                is_waiting = self._state == state
                claims = Claims(kind, by_step(steps, lost), is_waiting, uses, weights[held["stay"]])
                self._hold(claims, _HOLDING[kind])

    def _find_the_preemptors(self) -> None:
        """All lose what a second reading adds to a step, and its own request loses the pace too."""
        rank, steps = self._rank, self._rank.steps
        if not len(again := rank.reads[rank.reads["is_again"]]):
            return
        read_in = steps[again["step"]]
        read, stays, shares = preemptors(
            self._history.rank, numbers=again["stay"], read_at=read_in["start"]
        )
        uses = Spans(stays, read_in["start"][read], read_in["end"][read])
        rereads = np.bincount(again["step"])[again["step"]]
        for is_waiting, costs in (
            (np.ones(len(self._state), bool), again["share"] * 1.0),
            (self._is_again, read_in["pace_share"] / rereads),
            *((self._state == out, costs) for out, costs in self._again_hog_shares.items()),
        ):
            if costs.any():
                lost = by_step(steps, sum_by(again["step"], costs, len(steps)))
                claims = Claims("cache", lost, is_waiting, uses, shares * costs[read])
                self._hold(claims, "recompute")

    def _hold(self, claims: Claims, cause: Cause) -> None:
        holders = Holders(
            claims.lost,
            waits=Spans(self.rows[self._owner], self._start, self._end),
            is_waiting=claims.is_waiting,
            holds=claims.uses._replace(row=self._history.owners[claims.uses.row]),
            weights=claims.weights,
        )
        claims = claims._replace(lost=holders.each)
        self._holdings.append(_Holding(cause, holders, claims))

    @cached_property
    def _passings(self) -> list[Passing]:
        steps, reads = self._rank.steps, self._rank.reads
        read_in = steps[reads["step"]]
        uses = Spans(self._stay_of_read, read_in["start"], read_in["end"])
        always = Curve.of(steps["start"][:1], steps["end"][-1:])
        claims = [Claims("prefill", always, np.ones(len(self._state), bool), uses, self._shares)]
        for out, shares in self._hog_shares.items():
            if shares.any():
                claims.append(Claims("prefill", always, self._state == out, uses, shares))
        claims += [each.claims for each in self._holdings if each.cause != "recompute"]
        waits, backlogs = Spans(self._owner, self._start, self._end), self._history.backlogs
        victims = Victims(waits, self._whole_stays, self._arrived)
        return [
            Passing(backlogs, paper, claims=claims, victims=victims)
            for paper in range(len(backlogs.papers))
        ]

    def _passed(self, victims: Bools) -> list[Passed]:
        return [each for passing in self._passings for each in passing.passed(victims)]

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
        own_hold_s, again_s = np.zeros((2, len(start)))
        for cause, holders, claims in self._holdings:
            self._held_s[claims.kind] += holders.held_s
            own_hold_s += holders.own_s
            again_s += holders.held_s * (cause == "recompute")
        self._frozen_s = self._frozen.area(start, end).clip(0, length - self._behind_s)
        idle_s = length - self._frozen_s - other_s - own_hold_s
        waited_s = np.where(is_out, idle_s, self._behind_s + again_s).clip(0)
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
        self.paused_s = self._sum(self._held_s["cache"] * (is_late & (self._state != _DECODING)))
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
        caused_s: Floats = self._shares * there_s.clip(0)
        for out, shares in self._hog_shares.items():
            if shares.any():
                caused_s += shares * self._counting(spans & (self._state == out)).area(start, end)
        is_victim = victims[self._sender_of_read[self._other_reads]]
        caused_s[self._other_reads] -= (self._other_s + self._other_hog_s) * is_victim
        return caused_s.clip(0)

    @cached_property
    def _passed_for_all(self) -> list[Passed]:
        return self._passed(np.ones(len(self.rows), bool))

    def blame(self, victims: Bools) -> dict[Kind, Blame]:
        is_all = victims.all()
        by_reads = self._by_reads_to_all if is_all else self._by_reads(victims)
        found: dict[Kind, list[Blame]] = {"prefill": [Blame(self._readers, by_reads)]}
        for _, holders, claims in self._holdings:
            if holders.held_s.any():
                found.setdefault(claims.kind, []).append(holders.blame(victims[self._owner]))
        for kind, stays, seconds in self._passed_for_all if is_all else self._passed(victims):
            found.setdefault(kind, []).append(Blame(self._history.owners[stays], seconds))
        return {
            kind: Blame(*map(np.concatenate, zip(*some, strict=True)))
            for kind, some in found.items()
        }

    def _in_the_way(self, span: int) -> Iterator[tuple[Cause, Ints, Ints, Floats, Floats, Floats]]:
        """Culprits, their stays, from when to when, and their seconds before any is passed on."""
        steps, reads = self._rank.steps, self._rank.reads
        since, until = self._start[span], self._end[span]
        first = np.searchsorted(steps["end"], since, side="right")
        bounds = np.searchsorted(reads["step"], [first, np.searchsorted(steps["start"], until)])
        at = np.arange(*bounds)
        at = at[self._sender_of_read[at] != self._owner[span]]
        read_in = steps[reads["step"][at]]
        start, end = np.maximum(since, read_in["start"]), np.minimum(until, read_in["end"])
        hog_shares = self._hog_shares.get(self._state[span])
        seconds = (end - start) * (self._shares[at] + (0 if hog_shares is None else hog_shares[at]))
        yield "prefill", self._readers[at], self._stay_of_read[at], start, end, seconds
        for cause, holders, claims in self._holdings:
            if holders.held_s[span] > 0:
                holds, start, end, seconds = holders.charges(span)
                stays = claims.uses.row[holds]
                yield cause, self._history.owners[stays], stays, start, end, seconds

    def charges(self, victim: int) -> list[Charge]:
        charges: list[Charge] = []
        passed: dict[Part, tuple[float, float, float]] = {}
        passing = next((each for each in self._passings if each.takes(victim)), None)
        for span in np.flatnonzero(self._owner == victim).tolist():
            part: Part = "stalled" if self._is_late[span] else "queue"
            for cause, culprits, stays, start, end, seconds in self._in_the_way(span):
                passed_s: Floats = np.zeros(len(seconds))
                if passing and cause != "recompute":
                    passed_s = seconds * passing.share_passed(victim, stays)
                columns = (each.tolist() for each in (culprits, start, end, seconds - passed_s))
                charges += [
                    Charge(culprit, part, cause, *rest)
                    for culprit, *rest in zip(*columns, strict=True)
                    if rest[-1] > 0
                ]
                if (some := passed_s > 0).any():
                    since, until, sum_s = passed.get(part, (np.inf, -np.inf, 0.0))
                    since, until = min(since, start[some].min()), max(until, end[some].max())
                    passed[part] = float(since), float(until), sum_s + passed_s.sum()
        for part, (since, until, sum_s) in passed.items():
            assert passing
            stays, seconds = passing.share_out(victim, sum_s)
            debtors = zip(self._history.owners[stays].tolist(), seconds.tolist(), strict=True)
            charges += [Charge(row, part, "backlog", since, until, each) for row, each in debtors]
        return charges

    @cached_property
    def _prompts(self) -> tuple[Ints, Ints, Bools]:
        """Each one's first read, each read's prompt, and whether each took long."""
        reads = self._rank.reads
        _, firsts, prompt = np.unique(reads["stay"], return_index=True, return_inverse=True)
        shares = self._shares + np.maximum(*self._hog_shares.values())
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
        np.maximum.at(end, prompt, read_in["end"] * ~self._rank.reads["is_again"])
        delay_s = sum_by(prompt, self._by_reads_to_all, size)
        for kind, stays, seconds in self._passed_for_all:
            if kind == "prefill":
                places = places_of(stays, self._stay_of_read[firsts])
                delay_s += sum_by(places[places >= 0], seconds[places >= 0], size)
        victims = np.searchsorted(np.sort(self._sent), end)
        victims -= np.searchsorted(np.sort(self._left), start, side="right")
        victims -= self._sender_of_read[firsts] >= 0
        found = is_long & (delay_s >= LEAST_WAIT_S) & (end > 0)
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
