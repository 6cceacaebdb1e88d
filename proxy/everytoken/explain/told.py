"""Where each request's time went, and who caused its waits, from the steps of one rank.

A request that is in a step loses what others' prompts add to it. In the other two `states` it loses
the rest of the step too, to whoever had what it lacked: tokens, a place, or room in the cache.
Some of that blame then moves on: see `passing` and `preemptions`. A delay can also slow the
decoding after it: see `bunching`.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from everytoken.explain.account import (
    LEAST_FREEZE_S,
    LEAST_WAIT_S,
    UNTRACED,
    Blame,
    Blamed,
    Cause,
    Charge,
    Kind,
    LongSteps,
    Part,
    Prefills,
    Symptoms,
    Waits,
)
from everytoken.explain.bunching import Bunched
from everytoken.explain.curve import Bools, Curve, Floats, Ints, pairs, places_of, sum_by
from everytoken.explain.history import History, owners_of
from everytoken.explain.holders import Holders, Spans, by_step, cache_weights
from everytoken.explain.passing import Claims, Passed, Passing
from everytoken.explain.preemptions import preemptors
from everytoken.explain.states import DECODING, OUT, PASSED_OVER, READING, Shares, States
from everytoken.store.ranks import Rows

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
        readers = places_of(rank.reads["stay"], rank.stays["number"])
        self._stay_of_read = np.append(kept, -1)[readers]  # in the whole rank, or -1
        self._readers = history.owners[self._stay_of_read]
        if (is_open := readers < 0).any():
            self._readers[is_open] = owners_of(rank.reads["tag"][is_open], evidence_rows)
        self._spans, self._shares = States(rank, self._subjects, self._stays), Shares(rank)
        self._find_their_other_prompts()
        self._find_the_holders(kept)
        self._find_the_preemptors()
        self._split_their_time()

    def _find_their_other_prompts(self) -> None:
        """A request's further choices and prompts have stays too. Those reads are its own work."""
        spans = self._spans
        reads = self._rank.reads
        self._sender_of_read = sender = places_of(self._readers, self.rows)
        self._other_reads = others = np.flatnonzero((sender >= 0) & (spans.subject_of_read < 0))
        if not (len(others) and len(spans.owner)):
            self._other_reads = self._other_spans = others[:0]
            self._other_s = self._other_hog_s = np.zeros(0)
            return
        step = self._rank.steps[reads["step"][others]]
        keys = spans.owner + 1j * spans.start  # these sort by owner, and then by time
        order = np.argsort(keys)
        span = order[np.searchsorted(keys[order], sender[others] + 1j * step["end"]) - 1]
        since = np.maximum(step["start"], spans.start[span])
        met_s = (np.minimum(step["end"], spans.end[span]) - since).clip(0)
        met_s *= spans.owner[span] == sender[others]
        self._other_spans, self._other_s = span, self._shares.of_reads[others] * met_s
        shares = [self._shares.of_hogs[out][others] * (spans.state[span] == out) for out in OUT]
        self._other_hog_s = np.add(*shares) * met_s

    def _find_the_holders(self, kept: Ints) -> None:
        """`kept` are the stretch's stays, as places in the whole rank's."""
        rank, steps = self._rank, self._rank.steps
        self._holdings: list[_Holding] = []
        for (kind, state), lost in self._shares.lost.items():
            if lost.any():
                held = rank.decodes if kind == "decode" else rank.holds
                weights = cache_weights(rank.stays) if kind == "cache" else np.ones(len(kept))
                uses = Spans(kept[held["stay"]], held["start"], held["end"])
                is_waiting = self._spans.state == state
                claims = Claims(kind, by_step(steps, lost), is_waiting, uses, weights[held["stay"]])
                self._hold(claims, _HOLDING[kind])

    def _find_the_preemptors(self) -> None:
        """All lose what a second reading adds to a step, and its own request loses the pace too."""
        spans = self._spans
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
            (np.ones(len(spans.state), bool), again["share"] * 1.0),
            (spans.is_again, read_in["pace_share"] / rereads),
            *((spans.state == out, costs) for out, costs in self._shares.of_hogs_again.items()),
        ):
            if costs.any():
                lost = by_step(steps, sum_by(again["step"], costs, len(steps)))
                claims = Claims("cache", lost, is_waiting, uses, shares * costs[read])
                self._hold(claims, "recompute")

    def _hold(self, claims: Claims, cause: Cause) -> None:
        spans = self._spans
        holders = Holders(
            claims.lost,
            waits=Spans(self.rows[spans.owner], spans.start, spans.end),
            is_waiting=claims.is_waiting,
            holds=claims.uses._replace(row=self._history.owners[claims.uses.row]),
            weights=claims.weights,
        )
        claims = claims._replace(lost=holders.each)
        self._holdings.append(_Holding(cause, holders, claims))

    @cached_property
    def _passing(self) -> Passing | None:
        spans, backlogs = self._spans, self._history.backlogs
        if not np.isin(self._whole_stays, backlogs.victims).any():
            return None
        steps, reads = self._rank.steps, self._rank.reads
        read_in = steps[reads["step"]]
        uses = Spans(self._stay_of_read, read_in["start"], read_in["end"])
        always = Curve.of(steps["start"][:1], steps["end"][-1:])
        claims = [
            Claims("prefill", always, np.ones(len(spans.state), bool), uses, self._shares.of_reads)
        ]
        for out, shares in self._shares.of_hogs.items():
            if shares.any():
                claims.append(Claims("prefill", always, spans.state == out, uses, shares))
        return Passing(
            backlogs,
            claims=claims + [each.claims for each in self._holdings],
            waits=Spans(spans.owner, spans.start, spans.end),
            subjects=self._whole_stays,
        )

    def _passed(self, victims: Bools) -> list[Passed]:
        passed = list(self._passing.passed(victims)) if self._passing else []
        if self._bunched.seconds.any():
            passed += [Passed("bunching", *each) for each in self._bunched.passed(victims)]
        return passed

    def _owners(self, stays: Ints) -> Ints:
        """A stay of -1 has not ended."""
        return np.where(stays < 0, UNTRACED, self._history.owners[stays])

    def _split_their_time(self) -> None:
        spans = self._spans
        start, end, is_late = spans.start, spans.end, spans.is_late
        length, is_out = end - start, spans.state >= PASSED_OVER
        other_s = sum_by(self._other_spans, self._other_s, len(start))
        other_hog_s = sum_by(self._other_spans, self._other_hog_s, len(start))
        own_s = spans.own_share * length + other_s
        self._behind_s = (self._shares.read.area(start, end) - own_s).clip(0, length)
        hogged_s = [self._shares.hogged[out].area(start, end) * (spans.state == out) for out in OUT]
        self._hogged_s = (np.add(*hogged_s) - other_hog_s).clip(0)
        other_s = other_s + other_hog_s
        self._held_s = {kind: np.zeros(len(start)) for kind in _HOLDING}
        own_hold_s, again_s = np.zeros((2, len(start)))
        for cause, holders, claims in self._holdings:
            self._held_s[claims.kind] += holders.held_s
            own_hold_s += holders.own_s
            again_s += holders.held_s * (cause == "recompute")
        self._frozen_s = self._shares.frozen.area(start, end).clip(0, length - self._behind_s)
        idle_s = length - self._frozen_s - other_s - own_hold_s
        waited_s = np.where(is_out, idle_s, self._behind_s + again_s).clip(0)
        worked_s = length - self._frozen_s - waited_s - other_s
        self._bunched = Bunched(
            self._history.bunching,
            self._history.backlogs,
            subjects=self._whole_stays,
            most_s=spans.by_owner(worked_s * (spans.state == DECODING)).clip(0),
        )
        bunched_s = self._bunched.seconds

        tokens = self._rank.stays["prompt_tokens"][self._stays]
        intake_s = np.minimum(spans.sent - spans.arrived, _INTAKE_S + _INTAKE_TOKEN_S * tokens)
        after_s = spans.ended - spans.left
        client_s = np.minimum(after_s, self._subjects["held_back_s"])
        delivery_s = np.minimum(after_s - client_s, _DELIVERY_S)
        self.parts = np.column_stack(
            [
                spans.by_owner(waited_s * ~is_late),
                spans.by_owner(worked_s * (spans.state == READING) + other_s) + intake_s,
                spans.by_owner(worked_s * (spans.state != READING)) + delivery_s - bunched_s,
                spans.by_owner(waited_s * is_late) + bunched_s,
                self._subjects["upload_s"] + client_s,
            ]
        )
        self.paused_s = spans.by_owner(
            self._held_s["cache"] * (is_late & (spans.state != DECODING))
        )
        self.suffered_s = bunched_s + spans.by_owner(
            self._behind_s + self._hogged_s + sum(self._held_s.values())
        )

    def _by_reads(self, victims: Bools) -> Floats:
        spans = self._spans
        reads, theirs = self._rank.reads, victims[spans.owner]
        start, end = (self._rank.steps[edge][reads["step"]] for edge in ("start", "end"))
        subject = spans.subject_of_read
        own_s = np.minimum(end, spans.left[subject]) - np.maximum(start, spans.sent[subject])
        there_s = spans.counting(theirs).area(start, end)
        there_s -= own_s.clip(0) * (subject >= 0) * victims[subject]
        caused_s: Floats = self._shares.of_reads * there_s.clip(0)
        for out, shares in self._shares.of_hogs.items():
            if shares.any():
                caused_s += shares * spans.counting(theirs & (spans.state == out)).area(start, end)
        is_victim = victims[self._sender_of_read[self._other_reads]]
        caused_s[self._other_reads] -= (self._other_s + self._other_hog_s) * is_victim
        return caused_s.clip(0)

    @cached_property
    def _passed_for_all(self) -> list[Passed]:
        return self._passed(np.ones(len(self.rows), bool))

    def blame(self, victims: Bools) -> dict[Blamed, Blame]:
        is_all = victims.all()
        by_reads = self._by_reads_to_all if is_all else self._by_reads(victims)
        found: dict[Blamed, list[Blame]] = {"prefill": [Blame(self._readers, by_reads)]}
        for _, holders, claims in self._holdings:
            if holders.held_s.any():
                found.setdefault(claims.kind, []).append(holders.blame(victims[self._spans.owner]))
        for kind, stays, seconds in self._passed_for_all if is_all else self._passed(victims):
            found.setdefault(kind, []).append(Blame(self._owners(stays), seconds))
        return {
            kind: Blame(*map(np.concatenate, zip(*some, strict=True)))
            for kind, some in found.items()
        }

    def _in_the_way(self, span: int) -> Iterator[tuple[Cause, Ints, Ints, Floats, Floats, Floats]]:
        """Culprits, their stays, from when to when, and their seconds before any is passed on."""
        spans = self._spans
        steps, reads = self._rank.steps, self._rank.reads
        since, until = spans.start[span], spans.end[span]
        first = np.searchsorted(steps["end"], since, side="right")
        bounds = np.searchsorted(reads["step"], [first, np.searchsorted(steps["start"], until)])
        at = np.arange(*bounds)
        at = at[self._sender_of_read[at] != spans.owner[span]]
        read_in = steps[reads["step"][at]]
        start, end = np.maximum(since, read_in["start"]), np.minimum(until, read_in["end"])
        hog_shares = self._shares.of_hogs.get(spans.state[span])
        seconds = (end - start) * (
            self._shares.of_reads[at] + (0 if hog_shares is None else hog_shares[at])
        )
        yield "prefill", self._readers[at], self._stay_of_read[at], start, end, seconds
        for cause, holders, claims in self._holdings:
            if holders.held_s[span] > 0:
                holds, start, end, seconds = holders.charges(span)
                stays = claims.uses.row[holds]
                yield cause, self._history.owners[stays], stays, start, end, seconds

    def charges(self, victim: int) -> list[Charge]:
        charges: list[Charge] = []
        stays: list[int] = []
        for span in np.flatnonzero(self._spans.owner == victim).tolist():
            part: Part = "stalled" if self._spans.is_late[span] else "queue"
            for cause, *columns in self._in_the_way(span):
                for culprit, stay, *rest in zip(*(each.tolist() for each in columns), strict=True):
                    if rest[-1] > 0:
                        charges.append(Charge(culprit, part, cause, *rest))
                        stays.append(stay)
        if self._passing:
            charges = self._passing.applied(victim, charges, np.array(stays))
        return charges + self._for_bunching(victim)

    def _for_bunching(self, victim: int) -> list[Charge]:
        if not self._bunched.seconds[victim]:
            return []
        since, until = self._bunched.spans[victim].tolist()
        return [
            Charge(culprit, "stalled", "bunching", since, until, owed_s)
            for stays, seconds in self._bunched.passed(np.arange(len(self.rows)) == victim)
            for culprit, owed_s in zip(self._owners(stays).tolist(), seconds.tolist(), strict=True)
            if owed_s > 0 and culprit != self.rows[victim]
        ]

    @cached_property
    def _prompts(self) -> tuple[Ints, Ints, Bools]:
        """Each one's first read, each read's prompt, and whether each took long."""
        reads = self._rank.reads
        _, firsts, prompt = np.unique(reads["stay"], return_index=True, return_inverse=True)
        shares = self._shares.of_reads + np.maximum(*self._shares.of_hogs.values())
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
        met_s = sum_by(prompt, self._by_reads_to_all, size)
        delay_s = met_s.copy()
        for kind, stays, seconds in self._passed_for_all:
            if kind in ("prefill", "bunching"):
                places = places_of(stays, self._stay_of_read[firsts])
                delay_s += sum_by(places[places >= 0], seconds[places >= 0], size)
        victims = np.searchsorted(np.sort(self._spans.sent), end)
        victims -= np.searchsorted(np.sort(self._spans.left), start, side="right")
        victims -= self._sender_of_read[firsts] >= 0
        found = is_long & (delay_s >= LEAST_WAIT_S) & (end > 0)
        return Prefills(
            culprit=self._readers[firsts][found],
            start=start[found],
            end=end[found],
            victims=victims[found].clip(1),
            delay_s=delay_s[found],
            later_s=(delay_s - met_s)[found].clip(0),
        )

    def waits(self) -> dict[Kind, Waits]:
        spans = self._spans
        victim = self.rows[spans.owner]
        waits: dict[Kind, Waits] = {}
        for kind, held_s in self._held_s.items():
            found = held_s >= LEAST_WAIT_S
            waits[kind] = Waits(victim[found], spans.start[found], spans.end[found], held_s[found])
        steps = self._rank.steps
        frozen_s = self._shares.frozen.area(steps["start"], steps["end"])
        freezes = steps[frozen_s >= LEAST_FREEZE_S]
        met = np.flatnonzero(self._frozen_s > 0)
        firsts = np.searchsorted(freezes["end"], spans.start[met], side="right")
        of_met, of_freezes = pairs(firsts, np.searchsorted(freezes["start"], spans.end[met]))
        span, freeze = met[of_met], freezes[of_freezes]
        start = np.maximum(freeze["start"], spans.start[span])
        end = np.minimum(freeze["end"], spans.end[span])
        waits["freeze"] = Waits(victim[span], start, end, self._shares.frozen.area(start, end))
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
        spans = self._spans
        is_queued = (spans.state >= PASSED_OVER) | ~spans.is_late
        is_stream = self._subjects["chunks"][spans.owner] > 1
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
