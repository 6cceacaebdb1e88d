"""Who caused the waits of one scene, from token times."""

from functools import cached_property

import numpy as np

from everytoken.explain.account import (
    LEAST_FREEZE_S,
    LEAST_LONG_TOKENS,
    LEAST_WAIT_S,
    Blame,
    Blamed,
    Charge,
    Doubt,
    Kind,
    Part,
    Prefills,
    Symptoms,
    Waits,
)
from everytoken.explain.backlog import Backlogs
from everytoken.explain.curve import Bools, Curve, Floats, Ints, pairs, ratio, sum_by
from everytoken.explain.guessed import doubted_shares, overlooked_s
from everytoken.explain.holders import Spans
from everytoken.explain.inferred_parts import Split
from everytoken.explain.inferred_work import inferred_backlogs
from everytoken.explain.passing import Claims, Passed, Passing
from everytoken.explain.reads import uncached
from everytoken.explain.scene import Scene


class Inferred:
    """An `Account`. Private arrays have an entry for each of the scene's requests."""

    is_told = False
    rank: int | None = None

    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._split = split = Split(scene)
        self._reads = split.reads
        self._subjects = subjects = np.flatnonzero(scene.is_subject)
        client_s = scene.rows["upload_s"] + split.client_s
        parts = (split.queue_s, split.prefill_s, split.decode_s, split.stalled_s, client_s)
        paused_s = sum_by(scene.gaps.owner, split.gap_unknown_s * split.gap_is_pause, len(scene))
        self.rows = scene.members[subjects]
        self.parts = np.column_stack(parts)[subjects]
        self.paused_s, self.suffered_s = paused_s[subjects], split.suffered_s[subjects]

    def _by_reads(self, blames: Bools) -> Floats:
        """The delay that each request caused to these by its reads."""
        split = self._split
        scene, gaps, reads = self._scene, self._scene.gaps, self._reads
        share = split.queue_share * blames
        felt = Curve.of(
            np.append(scene.arrived, gaps.start),
            np.append(split.turn, gaps.end),
            np.append(share, split.gap_share * blames[gaps.owner]),
        )
        by_read = felt.area(reads.start, reads.end) - split.own_read_s * share[reads.owner]
        if (unseen := blames & (split.unseen_from < scene.ended)).any():
            there = Curve.of(
                split.unseen_from[unseen], scene.ended[unseen], split.unseen_share[unseen]
            )
            by_read += Curve.combining(np.multiply, there, split.slowing).area(
                reads.start, reads.end
            )
        beside_s = split.gap_beside_s * blames[gaps.owner]
        caused_s = sum_by(split.gap_beside.clip(0), beside_s, len(scene))
        return caused_s + sum_by(reads.owner, by_read.clip(0), len(scene))

    @cached_property
    def _by_reads_to_all(self) -> Floats:
        return self._by_reads(self._split.suffered_s > 0)

    @cached_property
    def backlogs(self) -> Backlogs:
        """Its stays are the scene's members."""
        return inferred_backlogs(
            self._scene,
            self._reads,
            slowing=self._split.slowing,
            lacked_room=self._split.slot_s > 0,
        )

    @cached_property
    def _passing(self) -> Passing | None:
        """Only the waits for a first token are passed on."""
        split = self._split
        scene, reads, backlogs = self._scene, self._reads, self.backlogs
        every = np.arange(len(scene))
        if not split.suffered_s[backlogs.victims].any():
            return None
        read = Spans(reads.owner, reads.start, reads.end)
        held = Spans(every, split.admitted, scene.ended)
        claims = [
            Claims(
                "prefill", reads.reading, np.ones(len(every), bool), read, np.ones(len(read.row))
            ),
            Claims("full", self._per_holder, split.slot_s > 0, held, np.ones(len(every))),
        ]
        waits = Spans(every, scene.arrived, split.turn)
        return Passing(backlogs, claims=claims, waits=waits, subjects=every)

    def _passed(self, blames: Bools) -> list[Passed]:
        return list(self._passing.passed(self._split.queue_share * blames)) if self._passing else []

    @cached_property
    def _passed_for_all(self) -> list[Passed]:
        return self._passed(self._split.suffered_s > 0)

    def blame(self, victims: Bools) -> dict[Blamed, Blame]:
        split = self._split
        scene = self._scene
        blames = np.zeros(len(scene), bool)
        blames[self._subjects] = victims & (self.suffered_s > 0)
        share = split.queue_share * blames * (split.slot_s > 0)
        each = Curve.combining(
            lambda waiting, decoding, holders: ratio(waiting * decoding, holders),
            Curve.of(scene.arrived, split.turn, share),
            split.decoding,
            split.holders,
        )
        by_reads = self._by_reads_to_all if victims.all() else self._by_reads(blames)
        found: dict[Blamed, Floats] = {
            "prefill": by_reads,
            "full": each.area(split.admitted, scene.ended),
        }
        for kind, stays, seconds in self._passed_for_all if victims.all() else self._passed(blames):
            found[kind] = found.get(kind, 0) + sum_by(stays, seconds, len(scene))
        return {kind: Blame(scene.members, seconds) for kind, seconds in found.items()}

    def _behind(
        self, victim: int, part: Part, spans: tuple[Floats, Floats], shares: Floats | Curve
    ) -> list[Charge]:
        reads = self._reads
        span, found = pairs(reads.end.searchsorted(spans[0]), reads.start.searchsorted(spans[1]))
        if not len(found):
            return []
        starts = np.maximum(spans[0][span], reads.start[found])
        ends = np.minimum(spans[1][span], reads.end[found])
        if isinstance(shares, Curve):
            seconds = shares.area(starts, ends) * self._split.unseen_share[victim]
        else:
            seconds = (ends - starts) * shares[span]
        columns = reads.owner[found], reads.is_again[found], starts, ends, seconds
        return [
            Charge(owner, part, "recompute" if is_again else "prefill", start, stop, own_s)
            for owner, is_again, start, stop, own_s in zip(
                *(c.tolist() for c in columns), strict=True
            )
            if own_s > 0 and owner != victim
        ]

    @cached_property
    def _per_holder(self) -> Curve:
        return Curve.combining(ratio, self._split.decoding, self._split.holders)

    @cached_property
    def _gaps_by_owner(self) -> tuple[Ints, Ints]:
        order = np.argsort(owners := self._scene.gaps.owner, kind="stable")
        return order, owners[order].searchsorted(np.arange(len(self._scene) + 1))

    def charges(self, victim: int) -> list[Charge]:
        split = self._split
        scene, gaps, origin = self._scene, self._scene.gaps, self._scene.origin
        if not split.suffered_s[victim := self._subjects[victim]]:
            return []
        wait, share = (scene.arrived[victim], split.turn[victim]), float(split.queue_share[victim])
        order, firsts = self._gaps_by_owner
        own, slow = slice(victim, victim + 1), order[firsts[victim] : firsts[victim + 1]]
        waiting = scene.arrived[own], split.turn[own]
        charges = self._behind(victim, "queue", waiting, split.queue_share[own]) if share else []
        if split.slot_s[victim]:
            holders = np.flatnonzero((split.admitted < wait[1]) & (scene.ended > wait[0]))
            starts = split.admitted[holders].clip(wait[0])
            ends = np.minimum(scene.ended[holders], wait[1])
            seconds = self._per_holder.area(starts, ends) * share
            held = zip(holders, starts, ends, seconds, strict=True)
            charges += [Charge(int(holder), "queue", "slot", *rest) for holder, *rest in held]
        if self._passing:
            stays = np.array([charge.culprit for charge in charges], int)
            charges = self._passing.applied(victim, charges, stays)
        if split.unseen_from[victim] < scene.ended[victim]:
            answer = split.unseen_from[own], scene.ended[own]
            charges += self._behind(victim, "stalled", answer, split.slowing)
        stalls = gaps.start[slow], gaps.end[slow]
        charges += self._behind(victim, "stalled", stalls, split.gap_share[slow])
        for gap in slow[split.gap_beside[slow] >= 0]:
            stall = gaps.start[gap], gaps.end[gap], split.gap_beside_s[gap]
            charges.append(Charge(int(split.gap_beside[gap]), "stalled", "prefill", *stall))
        return [
            Charge(
                int(scene.members[culprit]),
                part,
                cause,
                float(origin + start),
                float(origin + end),
                float(seconds),
            )
            for culprit, part, cause, start, end, seconds in charges
        ]

    @cached_property
    def _took_long(self) -> Bools:
        is_long = self._reads.seconds >= LEAST_WAIT_S
        is_long[self._split.gap_beside[self._split.gap_beside >= 0]] = True
        return is_long

    def prefills(self) -> Prefills:
        split = self._split
        scene, reads, gaps, delay_s = (
            self._scene,
            self._reads,
            self._scene.gaps,
            self._by_reads_to_all,
        )
        beside = np.flatnonzero(split.gap_beside >= 0)
        owner = np.append(reads.owner, split.gap_beside[beside])
        start, end = np.full(len(scene), np.inf), np.full(len(scene), -np.inf)
        np.minimum.at(start, owner, np.append(reads.start, gaps.start[beside]))
        np.maximum.at(end, owner, np.append(reads.end, gaps.end[beside]))
        found = np.flatnonzero(self._took_long & (delay_s >= LEAST_WAIT_S))
        blames = split.suffered_s > 0
        victims = np.searchsorted(scene.arrived[blames], end[found]) - blames[found]
        victims -= np.searchsorted(np.sort(scene.ended[blames]), start[found] + scene.pace[found])
        return Prefills(
            culprit=scene.members[found],
            start=scene.origin + start[found],
            end=scene.origin + end[found],
            victims=victims.clip(1),
            delay_s=delay_s[found],
            later_s=np.zeros(len(found)),
        )

    def waits(self) -> dict[Kind, Waits]:
        split = self._split
        scene, gaps = self._scene, self._scene.gaps
        is_long = (split.gap_unknown_s >= LEAST_FREEZE_S) & scene.is_subject[gaps.owner]
        is_long &= ((split.client_s == 0) & scene.is_witness)[gaps.owner]

        def of_gaps(found: Bools) -> Waits:
            start, end = scene.origin + gaps.start[found], scene.origin + gaps.end[found]
            return Waits(gaps.owner[found], start, end, split.gap_unknown_s[found])

        shut_out: Ints = np.flatnonzero((split.suffered_s > 0) & (split.slot_s >= LEAST_WAIT_S))
        since, queue_s = scene.origin + scene.arrived[shut_out], split.queue_s[shut_out]
        return {
            "full": Waits(
                shut_out, since, since + queue_s, np.fmin(split.slot_s[shut_out], queue_s)
            ),
            "paused": of_gaps(is_long & split.gap_is_pause),
            "freeze": of_gaps(is_long & ~split.gap_is_pause),
        }

    def symptoms(self) -> Symptoms:
        split = self._split
        scene, blames = self._scene, split.suffered_s > 0
        share = split.queue_share * blames
        starved_s = np.minimum(split.behind_s, split.slow_reading.area(scene.arrived, split.turn))
        served = scene.rows["is_served"]
        present = Curve.of(scene.arrived[served], scene.ended[served])
        crowded = Curve(present.knots, (present.levels > 1).astype(float))
        unknown_s = scene.rows["duration_s"][self._subjects] - self.parts.sum(axis=1)
        unseen_s = crowded.area(scene.arrived, scene.ended, where=served & ~scene.is_timed)
        hidden_s = unknown_s - self.paused_s - split.doubt_s[self._subjects]
        hidden_s *= scene.is_timed[self._subjects] & (hidden_s >= LEAST_WAIT_S)
        # The engine's own queue time is a wait, but names nobody.
        nameless_s = np.minimum(split.shut_out_s, split.queue_s - split.behind_s).clip(0)
        tokens = uncached(scene)
        long_s = self._by_reads_to_all * (self._took_long & ~(tokens < LEAST_LONG_TOKENS))
        worst = long_s.argmax()
        is_sized = long_s[worst] > 0 and tokens[worst] > 0
        doubts_s: dict[Doubt, float] = {
            "backlog": self._passing.unsettled_s(share) if self._passing else 0.0,
            "unseen": float(np.minimum(unknown_s, unseen_s[self._subjects]).sum()),
            "beside unseen": float(split.doubt_s[self._subjects].sum()),
            "hidden": float(hidden_s.sum() + nameless_s[self._subjects].sum()),
        }
        for doubt, shares in doubted_shares(scene, self._reads).items():
            doubts_s[doubt] = float(self._by_reads_to_all @ shares)
        return Symptoms(
            doubts_s=doubts_s,
            overlooked=Blame(scene.members, overlooked_s(scene, self._reads, blames=blames)),
            queued_s=float((split.behind_s - starved_s) @ share),
            stalled_s=float(split.stalled_s @ (blames & scene.is_timed)),
            starved_s=float(starved_s @ share),
            long_s=float(long_s.sum()),
            worst_prompt=(float(long_s[worst]), int(tokens[worst])) if is_sized else None,
        )
