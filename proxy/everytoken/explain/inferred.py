"""Where each request's time went in one scene, and who caused its waits, from token times."""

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
from everytoken.explain.hidden import find_readers_beside, with_slow_reads
from everytoken.explain.holders import Spans
from everytoken.explain.inferred_work import inferred_backlogs
from everytoken.explain.passing import Claims, Passed, Passing
from everytoken.explain.reads import find_reads, long_step_s, slack, uncached
from everytoken.explain.scene import Scene
from everytoken.explain.steps import find_pauses, find_steps

# A request that waited less than LEAST_WAIT_S in all, or so few decode steps, blames nobody.
_LEAST_WAIT_PACES = 3
# Short prefills alone must add up to more: vLLM can take 0.15 s to launch even the shortest.
_LEAST_SHORT_WAITS_S = 1.0
_JITTER_PACES = 4  # a shorter gap that no prefill explains is part of the pace
_READ_MARGIN = 2  # times the quickest long prefill's time for a token
_LEAST_FILL = 0.5  # of the places or the cache: traced requests that held no more shut nobody out
_UNSEEN_PACE_MARGIN = 1.25  # an unstreamed answer may take so much longer than its tokens suggest


class Inferred:
    """An `Account`. Private arrays have an entry for each of the scene's requests, or its gaps."""

    is_told = False
    rank: int | None = None

    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._gap_is_pause = is_pause = find_pauses(scene)
        self._gap_beside, self._has_ranks = find_readers_beside(scene, is_pause)
        is_preempted = is_pause & (not self._has_ranks)
        reads = find_reads(scene, find_steps(scene, is_pause), is_preempted)
        self._reads, self._slow_reading = with_slow_reads(scene, reads)
        self._split_the_wait()
        self._split_the_answer()
        self._split_unseen_answers()
        waited_s = self._queue_share * (self._behind_s + self._slot_s) + self._stalled_s
        least_s = np.where(self._met_an_incident(), LEAST_WAIT_S, _LEAST_SHORT_WAITS_S)
        least_s = np.maximum(least_s, _LEAST_WAIT_PACES * scene.pace)
        self._suffered_s = np.where(scene.is_subject & (waited_s >= least_s), waited_s, 0.0)

        self._subjects = subjects = np.flatnonzero(scene.is_subject)
        client_s = scene.rows["upload_s"] + self._client_s
        parts = (self._queue_s, self._prefill_s, self._decode_s, self._stalled_s, client_s)
        paused_s = sum_by(scene.gaps.owner, self._gap_unknown_s * is_pause, len(scene))
        self.rows = scene.members[subjects]
        self.parts = np.column_stack(parts)[subjects]
        self.paused_s, self.suffered_s = paused_s[subjects], self._suffered_s[subjects]

    def _met_an_incident(self) -> Bools:
        """Whether it found the batch full, or was there while another's long prompt was read."""
        scene, reads = self._scene, self._reads
        is_long = self._reads.seconds >= LEAST_WAIT_S
        of_long = is_long[reads.owner]
        long_s = Curve.of(reads.start[of_long], reads.end[of_long]).area(scene.arrived, scene.ended)
        met: Bools = (long_s - self._own_s * is_long > scene.pace) | (self._slot_s > 0)
        met[scene.gaps.owner[self._gap_beside >= 0]] = True
        return met

    def _split_the_wait(self) -> None:
        """From the arrival to the first token: `queue_s` and `prefill_s`."""
        scene, reads, steps = self._scene, self._reads, self._reads.steps
        arrived, rows = scene.arrived, scene.rows
        self._turn = turn = np.where(
            rows["is_served"], np.fmin(reads.read_by, scene.ended), arrived
        ).clip(arrived)
        inside = np.minimum(reads.end, turn[reads.owner])
        inside -= np.maximum(reads.start, arrived[reads.owner])
        self._own_read_s = inside.clip(0)
        self._own_s = own_s = sum_by(reads.owner, self._own_read_s, len(scene))
        self._behind_s = (self._reads.reading.area(arrived, turn) - own_s).clip(0)

        # Time in which the engine decoded at its pace, and read nothing.
        is_frozen = ~steps.is_steady & (steps.end - steps.start >= _JITTER_PACES * steps.pace)
        is_frozen &= ~steps.is_blind
        frozen = Curve.of(steps.start[is_frozen], steps.end[is_frozen])
        was_read = ~np.isnan(reads.read_by)
        self._admitted = np.where(was_read, turn, scene.ended)
        self._holders = Curve.of(self._admitted, scene.ended)
        self._decoding = Curve.combining(
            lambda holders, *busy: 1.0 * ((holders > 0) & (sum(busy) == 0)),
            self._holders,
            frozen,
            self._reads.reading,
        )
        stuck = Curve.combining(lambda a, b: a * (b == 0), frozen, self._reads.reading)

        # It waited for room if its turn came only when another request had ended.
        decoding_s = self._decoding.area(arrived, turn)
        freed = self._decoding.last_above_zero(turn - 2 * scene.pace) - slack(scene.pace)
        ends = np.sort(scene.ended[was_read])
        is_let_in = np.searchsorted(ends, freed) < np.searchsorted(ends, turn - scene.pace / 2)
        reported_s = rows["queue_s"]
        is_reported = ~np.isnan(reported_s)
        is_full = (is_let_in & scene.is_timed) | (reported_s > self._behind_s + slack(scene.pace))
        is_full &= not self._has_ranks  # those that decoded may be another rank's
        is_full &= decoding_s > slack(scene.pace)
        had_room = is_full & (self._fill(decoding_s) <= _LEAST_FILL)
        self._slot_s = np.where(is_full & ~had_room, decoding_s, 0.0)
        # So it did if it was read at once after a long wait, but for whom, nothing shows.
        is_late = scene.is_timed & (own_s >= long_step_s(scene.pace)) & ~is_full
        is_late &= decoding_s > _LEAST_SHORT_WAITS_S + slack(scene.pace)
        self._shut_out_s = decoding_s * (had_room | is_late)
        inferred_s = self._behind_s + self._slot_s

        # The engine's clock starts only when the step that was under way has ended.
        step = np.minimum(np.searchsorted(steps.end, arrived), len(steps.end) - 1)
        is_under_way = ~steps.is_blind[step] & (steps.start[step] + 2 * scene.pace < arrived)
        under_way_s = np.where(is_under_way, self._reads.reading.area(arrived, steps.end[step]), 0)
        wait_s = np.where(scene.is_timed, turn, scene.ended) - arrived
        reported_s = np.maximum(reported_s, np.minimum(under_way_s, self._behind_s))
        self._queue_s = np.minimum(wait_s, np.where(is_reported, reported_s, inferred_s))
        self._queue_share = np.minimum(1, ratio(self._queue_s, inferred_s))

        rest_s = wait_s - self._queue_s
        likely_s = rest_s - stuck.area(arrived, turn) - self._shut_out_s
        # If its prompt cannot have taken all that, it took what slow steps show, or one step.
        likely_s = np.where(likely_s > reads.most_s, scene.pace, likely_s).clip(own_s)
        prefill_s = np.where(scene.is_timed, np.where(is_reported, rest_s, likely_s), own_s)
        prefill_s = np.minimum(rest_s, prefill_s)
        self._doubt_s = (prefill_s - self._surely_read_s()).clip(0) * ~is_reported
        self._prefill_s = prefill_s - self._doubt_s

    def _fill(self, decoding_s: Floats) -> Floats:
        """What traced requests held while each waited, of the most that streams show to fit."""
        scene, rows = self._scene, self._scene.rows
        prompts = np.nan_to_num(rows["prompt_tokens"])

        def share(sizes: Floats, sure_sizes: Floats, own: Floats | float) -> Floats:
            shown = scene.is_witness
            room = Curve.of(scene.first[shown], scene.last[shown], sure_sizes[shown])
            holding = Curve.of(self._admitted, scene.ended, sizes)
            held = Curve.combining(np.multiply, holding, self._decoding)
            mean = ratio(held.area(scene.arrived, self._turn), decoding_s)
            return (mean + own) / max(1.0, room.levels.max(initial=0))

        places, tokens = rows["places"] * 1.0, prompts + rows["output_tokens"]
        is_sized = not np.isnan(rows["prompt_tokens"][scene.is_witness]).any()
        of_cache = share(tokens, prompts, prompts) if is_sized else 0.0
        return np.maximum(share(places, places, 0.0), of_cache)

    def _surely_read_s(self) -> Floats:
        """If a request ended while no stream ran, one that waited may have lacked its place."""
        scene, steps, rows = self._scene, self._reads.steps, self._scene.rows
        ends = scene.ended[rows["is_served"] & ~scene.is_witness]
        step = np.minimum(np.searchsorted(steps.end, ends), len(steps.end) - 1)
        ends = np.sort(np.append(ends[steps.is_blind[step] & (steps.start[step] < ends)], -np.inf))
        freed = ends[np.searchsorted(ends, self._turn - scene.pace / 2) - 1]
        tokens = uncached(scene)
        shown = scene.is_timed & (tokens >= LEAST_LONG_TOKENS)
        quickest = (
            ((scene.first - scene.arrived)[shown] / tokens[shown]).min() if shown.any() else 0.0
        )
        likely_s = _READ_MARGIN * quickest * tokens + slack(scene.pace)
        is_in_doubt = scene.is_timed & (freed > scene.arrived)
        return np.where(is_in_doubt, np.fmax(self._turn - freed, likely_s), np.inf)

    def _split_the_answer(self) -> None:
        """From the first token to the end: `decode_s`, `stalled_s` and `client_s`."""
        scene, gaps, size = self._scene, self._scene.gaps, len(self._scene)
        length, pace = gaps.end - gaps.start, scene.pace[gaps.owner]
        self._gap_share = np.where(self._gap_is_pause, 0, 1 - pace / length)
        stalled = self._gap_share * self._reads.reading.area(gaps.start, gaps.end).clip(0, length)
        self._gap_beside_s = np.where(self._gap_beside >= 0, length - pace, 0)
        stalled += self._gap_beside_s
        rest = (length - pace - stalled).clip(0)
        is_steady = gaps.is_steady & (self._reads.hidden.area(gaps.start, gaps.end) < length / 2)
        # A batch is never slower than if each of its requests had a step of its own.
        places = Curve.of(self._admitted, scene.ended, scene.rows["places"] * 1.0)
        is_steady &= length <= pace * places.mean(gaps.start, gaps.end)
        is_pace = (rest < (_JITTER_PACES - 1) * pace) | (is_steady & ~self._gap_is_pause)
        self._gap_unknown_s = np.where(is_pace, 0, rest)
        stalled_s = sum_by(gaps.owner, stalled, size)
        unknown_s = sum_by(gaps.owner, self._gap_unknown_s, size)
        answer_s = np.nan_to_num(scene.ended - scene.first)

        # A client's hold shows as gaps, so it is taken from those first, and from the pace last.
        before_s = scene.ended - scene.arrived - self._queue_s - self._prefill_s
        room_s = np.where(scene.is_timed, answer_s, before_s)
        self._client_s = np.minimum(scene.rows["held_back_s"], room_s).clip(0)
        self._stalled_s = (stalled_s - (self._client_s - unknown_s).clip(0)).clip(0)
        unknown_s = (unknown_s - self._client_s).clip(0)
        self._decode_s = (answer_s - self._client_s - self._stalled_s - unknown_s).clip(0)
        self._gap_share *= ratio(self._stalled_s, stalled_s)[gaps.owner]
        self._gap_beside_s *= ratio(self._stalled_s, stalled_s)[gaps.owner]

    def _split_unseen_answers(self) -> None:
        """An answer that was not streamed was in the steps that streams saw meanwhile."""
        scene, steps = self._scene, self._reads.steps
        is_unseen = ~scene.is_timed & ~np.isnan(self._reads.read_by) & (scene.decodes > 0)
        self._unseen_from = since = np.where(
            is_unseen, np.fmin(self._turn, scene.ended), scene.ended
        )
        slow = (1 - ratio(steps.pace, steps.end - steps.start)).clip(0) * ~steps.is_blind
        self._slowing = Curve.of(steps.start, steps.end, slow)
        stalling = Curve.combining(np.multiply, self._slowing, self._reads.reading)
        room_s = scene.ended - scene.arrived - self._queue_s - self._prefill_s - self._client_s
        stalled_s = stalling.area(since, scene.ended)
        self._unseen_share = np.minimum(1, ratio(room_s.clip(0), stalled_s))
        stalled_s *= self._unseen_share
        blind = Curve.of(steps.start[steps.is_blind], steps.end[steps.is_blind])
        seen_s = scene.ended - since - blind.area(since, scene.ended)
        seen_s -= self._slowing.area(since, scene.ended)
        most_s = np.minimum(_UNSEEN_PACE_MARGIN * scene.decodes * scene.pace, room_s - stalled_s)
        self._stalled_s += stalled_s
        self._decode_s += np.minimum(seen_s, most_s).clip(0)

    def _by_reads(self, blames: Bools) -> Floats:
        """The delay that each request caused to these by its reads."""
        scene, gaps, reads = self._scene, self._scene.gaps, self._reads
        share = self._queue_share * blames
        felt = Curve.of(
            np.append(scene.arrived, gaps.start),
            np.append(self._turn, gaps.end),
            np.append(share, self._gap_share * blames[gaps.owner]),
        )
        by_read = felt.area(reads.start, reads.end) - self._own_read_s * share[reads.owner]
        if (unseen := blames & (self._unseen_from < scene.ended)).any():
            there = Curve.of(
                self._unseen_from[unseen], scene.ended[unseen], self._unseen_share[unseen]
            )
            by_read += Curve.combining(np.multiply, there, self._slowing).area(
                reads.start, reads.end
            )
        beside_s = self._gap_beside_s * blames[gaps.owner]
        caused_s = sum_by(self._gap_beside.clip(0), beside_s, len(scene))
        return caused_s + sum_by(reads.owner, by_read.clip(0), len(scene))

    @cached_property
    def _by_reads_to_all(self) -> Floats:
        return self._by_reads(self._suffered_s > 0)

    @cached_property
    def backlogs(self) -> Backlogs:
        """Its stays are the scene's members."""
        return inferred_backlogs(
            self._scene, self._reads, slowing=self._slowing, lacked_room=self._slot_s > 0
        )

    @cached_property
    def _passing(self) -> Passing | None:
        """Only the waits for a first token are passed on."""
        scene, reads, backlogs = self._scene, self._reads, self.backlogs
        every = np.arange(len(scene))
        if not self._suffered_s[backlogs.victims].any():
            return None
        read = Spans(reads.owner, reads.start, reads.end)
        held = Spans(every, self._admitted, scene.ended)
        claims = [
            Claims(
                "prefill",
                self._reads.reading,
                np.ones(len(every), bool),
                read,
                np.ones(len(read.row)),
            ),
            Claims("full", self._per_holder, self._slot_s > 0, held, np.ones(len(every))),
        ]
        waits = Spans(every, scene.arrived, self._turn)
        return Passing(backlogs, claims=claims, waits=waits, subjects=every)

    def _passed(self, blames: Bools) -> list[Passed]:
        return list(self._passing.passed(self._queue_share * blames)) if self._passing else []

    @cached_property
    def _passed_for_all(self) -> list[Passed]:
        return self._passed(self._suffered_s > 0)

    def blame(self, victims: Bools) -> dict[Blamed, Blame]:
        scene = self._scene
        blames = np.zeros(len(scene), bool)
        blames[self._subjects] = victims & (self.suffered_s > 0)
        share = self._queue_share * blames * (self._slot_s > 0)
        each = Curve.combining(
            lambda waiting, decoding, holders: ratio(waiting * decoding, holders),
            Curve.of(scene.arrived, self._turn, share),
            self._decoding,
            self._holders,
        )
        by_reads = self._by_reads_to_all if victims.all() else self._by_reads(blames)
        found: dict[Blamed, Floats] = {
            "prefill": by_reads,
            "full": each.area(self._admitted, scene.ended),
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
            seconds = shares.area(starts, ends) * self._unseen_share[victim]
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
        return Curve.combining(ratio, self._decoding, self._holders)

    @cached_property
    def _gaps_by_owner(self) -> tuple[Ints, Ints]:
        order = np.argsort(owners := self._scene.gaps.owner, kind="stable")
        return order, owners[order].searchsorted(np.arange(len(self._scene) + 1))

    def charges(self, victim: int) -> list[Charge]:
        scene, gaps, origin = self._scene, self._scene.gaps, self._scene.origin
        if not self._suffered_s[victim := self._subjects[victim]]:
            return []
        wait, share = (scene.arrived[victim], self._turn[victim]), float(self._queue_share[victim])
        order, firsts = self._gaps_by_owner
        own, slow = slice(victim, victim + 1), order[firsts[victim] : firsts[victim + 1]]
        waiting = scene.arrived[own], self._turn[own]
        charges = self._behind(victim, "queue", waiting, self._queue_share[own]) if share else []
        if self._slot_s[victim]:
            holders = np.flatnonzero((self._admitted < wait[1]) & (scene.ended > wait[0]))
            starts = self._admitted[holders].clip(wait[0])
            ends = np.minimum(scene.ended[holders], wait[1])
            seconds = self._per_holder.area(starts, ends) * share
            held = zip(holders, starts, ends, seconds, strict=True)
            charges += [Charge(int(holder), "queue", "slot", *rest) for holder, *rest in held]
        if self._passing:
            stays = np.array([charge.culprit for charge in charges], int)
            charges = self._passing.applied(victim, charges, stays)
        if self._unseen_from[victim] < scene.ended[victim]:
            answer = self._unseen_from[own], scene.ended[own]
            charges += self._behind(victim, "stalled", answer, self._slowing)
        stalls = gaps.start[slow], gaps.end[slow]
        charges += self._behind(victim, "stalled", stalls, self._gap_share[slow])
        for gap in slow[self._gap_beside[slow] >= 0]:
            stall = gaps.start[gap], gaps.end[gap], self._gap_beside_s[gap]
            charges.append(Charge(int(self._gap_beside[gap]), "stalled", "prefill", *stall))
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
        is_long[self._gap_beside[self._gap_beside >= 0]] = True
        return is_long

    def prefills(self) -> Prefills:
        scene, reads, gaps, delay_s = (
            self._scene,
            self._reads,
            self._scene.gaps,
            self._by_reads_to_all,
        )
        beside = np.flatnonzero(self._gap_beside >= 0)
        owner = np.append(reads.owner, self._gap_beside[beside])
        start, end = np.full(len(scene), np.inf), np.full(len(scene), -np.inf)
        np.minimum.at(start, owner, np.append(reads.start, gaps.start[beside]))
        np.maximum.at(end, owner, np.append(reads.end, gaps.end[beside]))
        found = np.flatnonzero(self._took_long & (delay_s >= LEAST_WAIT_S))
        blames = self._suffered_s > 0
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
        scene, gaps = self._scene, self._scene.gaps
        is_long = (self._gap_unknown_s >= LEAST_FREEZE_S) & scene.is_subject[gaps.owner]
        is_long &= ((self._client_s == 0) & scene.is_witness)[gaps.owner]

        def of_gaps(found: Bools) -> Waits:
            start, end = scene.origin + gaps.start[found], scene.origin + gaps.end[found]
            return Waits(gaps.owner[found], start, end, self._gap_unknown_s[found])

        shut_out: Ints = np.flatnonzero((self._suffered_s > 0) & (self._slot_s >= LEAST_WAIT_S))
        since, queue_s = scene.origin + scene.arrived[shut_out], self._queue_s[shut_out]
        return {
            "full": Waits(
                shut_out, since, since + queue_s, np.fmin(self._slot_s[shut_out], queue_s)
            ),
            "paused": of_gaps(is_long & self._gap_is_pause),
            "freeze": of_gaps(is_long & ~self._gap_is_pause),
        }

    def symptoms(self) -> Symptoms:
        scene, blames = self._scene, self._suffered_s > 0
        share = self._queue_share * blames
        starved_s = np.minimum(self._behind_s, self._slow_reading.area(scene.arrived, self._turn))
        served = scene.rows["is_served"]
        present = Curve.of(scene.arrived[served], scene.ended[served])
        crowded = Curve(present.knots, (present.levels > 1).astype(float))
        unknown_s = scene.rows["duration_s"][self._subjects] - self.parts.sum(axis=1)
        unseen_s = crowded.area(scene.arrived, scene.ended) * (served & ~scene.is_timed)
        hidden_s = unknown_s - self.paused_s - self._doubt_s[self._subjects]
        hidden_s *= scene.is_timed[self._subjects] & (hidden_s >= LEAST_WAIT_S)
        # The engine's own queue time is a wait, but names nobody.
        nameless_s = np.minimum(self._shut_out_s, self._queue_s - self._behind_s).clip(0)
        tokens = uncached(scene)
        long_s = self._by_reads_to_all * (self._took_long & ~(tokens < LEAST_LONG_TOKENS))
        worst = long_s.argmax()
        is_sized = long_s[worst] > 0 and tokens[worst] > 0
        doubts_s: dict[Doubt, float] = {
            "backlog": self._passing.unsettled_s(share) if self._passing else 0.0,
            "unseen": float(np.minimum(unknown_s, unseen_s[self._subjects]).sum()),
            "beside unseen": float(self._doubt_s[self._subjects].sum()),
            "hidden": float(hidden_s.sum() + nameless_s[self._subjects].sum()),
        }
        for doubt, shares in doubted_shares(scene, self._reads).items():
            doubts_s[doubt] = float(self._by_reads_to_all @ shares)
        return Symptoms(
            doubts_s=doubts_s,
            overlooked=Blame(scene.members, overlooked_s(scene, self._reads, blames=blames)),
            queued_s=float((self._behind_s - starved_s) @ share),
            stalled_s=float(self._stalled_s @ (blames & scene.is_timed)),
            starved_s=float(starved_s @ share),
            long_s=float(long_s.sum()),
            worst_prompt=(float(long_s[worst]), int(tokens[worst])) if is_sized else None,
        )
