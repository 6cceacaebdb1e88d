"""Where each request's time went in one scene, from token times."""

import numpy as np

from everytoken.explain.account import LEAST_LONG_TOKENS, LEAST_WAIT_S
from everytoken.explain.curve import Bools, Curve, Floats, ratio, sum_by
from everytoken.explain.hidden import find_readers_beside, with_slow_reads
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


class Split:
    """Its arrays have an entry for each of the scene's requests, or its gaps."""

    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self.gap_is_pause = is_pause = find_pauses(scene)
        self.gap_beside, self._has_ranks = find_readers_beside(scene, is_pause)
        is_preempted = is_pause & (not self._has_ranks)
        reads = find_reads(scene, find_steps(scene, is_pause), is_preempted)
        self.reads, self.slow_reading = with_slow_reads(scene, reads)
        self._split_the_wait()
        self._split_the_answer()
        self._split_unseen_answers()
        waited_s = self.queue_share * (self.behind_s + self.slot_s) + self.stalled_s
        least_s = np.where(self._met_an_incident(), LEAST_WAIT_S, _LEAST_SHORT_WAITS_S)
        least_s = np.maximum(least_s, _LEAST_WAIT_PACES * scene.pace)
        self.suffered_s = np.where(scene.is_subject & (waited_s >= least_s), waited_s, 0.0)

    def _met_an_incident(self) -> Bools:
        """Whether it found the batch full, or was there while another's long prompt was read."""
        scene, reads = self._scene, self.reads
        is_long = self.reads.seconds >= LEAST_WAIT_S
        of_long = is_long[reads.owner]
        long_s = Curve.of(reads.start[of_long], reads.end[of_long]).area(scene.arrived, scene.ended)
        met: Bools = (long_s - self._own_s * is_long > scene.pace) | (self.slot_s > 0)
        met[scene.gaps.owner[self.gap_beside >= 0]] = True
        return met

    def _split_the_wait(self) -> None:
        """From the arrival to the first token: `queue_s` and `prefill_s`."""
        scene, reads, steps = self._scene, self.reads, self.reads.steps
        arrived, rows = scene.arrived, scene.rows
        self.turn = turn = np.where(
            rows["is_served"], np.fmin(reads.read_by, scene.ended), arrived
        ).clip(arrived)
        inside = np.minimum(reads.end, turn[reads.owner])
        inside -= np.maximum(reads.start, arrived[reads.owner])
        self.own_read_s = inside.clip(0)
        self._own_s = own_s = sum_by(reads.owner, self.own_read_s, len(scene))
        self.behind_s = (self.reads.reading.area(arrived, turn) - own_s).clip(0)

        # Time in which the engine decoded at its pace, and read nothing.
        is_frozen = ~steps.is_steady & (steps.end - steps.start >= _JITTER_PACES * steps.pace)
        is_frozen &= ~steps.is_blind
        frozen = Curve.of(steps.start[is_frozen], steps.end[is_frozen])
        was_read = ~np.isnan(reads.read_by)
        self.admitted = np.where(was_read, turn, scene.ended)
        self.holders = Curve.of(self.admitted, scene.ended)
        self._places = Curve.of(self.admitted, scene.ended, rows["places"] * 1.0)
        self.decoding = Curve.combining(
            lambda holders, *busy: 1.0 * ((holders > 0) & (sum(busy) == 0)),
            self.holders,
            frozen,
            self.reads.reading,
        )
        stuck = Curve.combining(lambda a, b: a * (b == 0), frozen, self.reads.reading)

        # It waited for room if its turn came only when another request had ended.
        decoding_s = self.decoding.area(arrived, turn)
        freed = self.decoding.last_above_zero(turn - 2 * scene.pace) - slack(scene.pace)
        ends = np.sort(scene.ended[was_read])
        is_let_in = np.searchsorted(ends, freed) < np.searchsorted(ends, turn - scene.pace / 2)
        reported_s = rows["queue_s"]
        is_reported = ~np.isnan(reported_s)
        is_full = (is_let_in & scene.is_timed) | (reported_s > self.behind_s + slack(scene.pace))
        is_full &= not self._has_ranks  # those that decoded may be another rank's
        is_full &= decoding_s > slack(scene.pace)
        had_room = is_full & (self._fill(decoding_s, is_full) <= _LEAST_FILL)
        self.slot_s = np.where(is_full & ~had_room, decoding_s, 0.0)
        # So it did if it was read at once after a long wait, but for whom, nothing shows.
        is_late = scene.is_timed & (own_s >= long_step_s(scene.pace)) & ~is_full
        is_late &= decoding_s > _LEAST_SHORT_WAITS_S + slack(scene.pace)
        self.shut_out_s = decoding_s * (had_room | is_late)
        inferred_s = self.behind_s + self.slot_s

        # The engine's clock starts only when the step that was under way has ended.
        step = np.minimum(np.searchsorted(steps.end, arrived), len(steps.end) - 1)
        is_under_way = ~steps.is_blind[step] & (steps.start[step] + 2 * scene.pace < arrived)
        under_way_s = self.reads.reading.area(arrived, steps.end[step], where=is_under_way)
        wait_s = np.where(scene.is_timed, turn, scene.ended) - arrived
        reported_s = np.maximum(reported_s, np.minimum(under_way_s, self.behind_s))
        self.queue_s = np.minimum(wait_s, np.where(is_reported, reported_s, inferred_s))
        self.queue_share = np.minimum(1, ratio(self.queue_s, inferred_s))

        rest_s = wait_s - self.queue_s
        likely_s = rest_s - stuck.area(arrived, turn) - self.shut_out_s
        # If its prompt cannot have taken all that, it took what slow steps show, or one step.
        likely_s = np.where(likely_s > reads.most_s, scene.pace, likely_s).clip(own_s)
        prefill_s = np.where(scene.is_timed, np.where(is_reported, rest_s, likely_s), own_s)
        prefill_s = np.minimum(rest_s, prefill_s)
        self.doubt_s = (prefill_s - self._surely_read_s()).clip(0) * ~is_reported
        self.prefill_s = prefill_s - self.doubt_s

    def _fill(self, decoding_s: Floats, is_full: Bools) -> Floats:
        """What traced requests held while each waited, of the most that streams show to fit."""
        scene, rows = self._scene, self._scene.rows
        prompts = np.nan_to_num(rows["prompt_tokens"])

        def share(holding: Curve, sure_sizes: Floats, own: Floats | float) -> Floats:
            shown = scene.is_witness
            room = Curve.of(scene.first[shown], scene.last[shown], sure_sizes[shown])
            held = Curve.combining(np.multiply, holding, self.decoding)
            mean = ratio(held.area(scene.arrived, self.turn, where=is_full), decoding_s)
            return (mean + own) / max(1.0, room.levels.max(initial=0))

        cached = Curve.of(self.admitted, scene.ended, prompts + rows["output_tokens"])
        is_sized = not np.isnan(rows["prompt_tokens"][scene.is_witness]).any()
        of_cache = share(cached, prompts, prompts) if is_sized else 0.0
        return np.maximum(share(self._places, rows["places"] * 1.0, 0.0), of_cache)

    def _surely_read_s(self) -> Floats:
        """If a request ended while no stream ran, one that waited may have lacked its place."""
        scene, steps, rows = self._scene, self.reads.steps, self._scene.rows
        ends = scene.ended[rows["is_served"] & ~scene.is_witness]
        step = np.minimum(np.searchsorted(steps.end, ends), len(steps.end) - 1)
        ends = np.sort(np.append(ends[steps.is_blind[step] & (steps.start[step] < ends)], -np.inf))
        freed = ends[np.searchsorted(ends, self.turn - scene.pace / 2) - 1]
        tokens = uncached(scene)
        shown = scene.is_timed & (tokens >= LEAST_LONG_TOKENS)
        quickest = (
            ((scene.first - scene.arrived)[shown] / tokens[shown]).min() if shown.any() else 0.0
        )
        likely_s = _READ_MARGIN * quickest * tokens + slack(scene.pace)
        is_in_doubt = scene.is_timed & (freed > scene.arrived)
        return np.where(is_in_doubt, np.fmax(self.turn - freed, likely_s), np.inf)

    def _split_the_answer(self) -> None:
        """From the first token to the end: `decode_s`, `stalled_s` and `client_s`."""
        scene, gaps, size = self._scene, self._scene.gaps, len(self._scene)
        length, pace = gaps.end - gaps.start, scene.pace[gaps.owner]
        self.gap_share = np.where(self.gap_is_pause, 0, 1 - pace / length)
        stalled = self.gap_share * self.reads.reading.area(gaps.start, gaps.end).clip(0, length)
        self.gap_beside_s = np.where(self.gap_beside >= 0, length - pace, 0)
        stalled += self.gap_beside_s
        rest = (length - pace - stalled).clip(0)
        is_steady = gaps.is_steady & (self.reads.hidden.area(gaps.start, gaps.end) < length / 2)
        # A batch is never slower than if each of its requests had a step of its own.
        is_steady &= length <= pace * self._places.mean(gaps.start, gaps.end, where=is_steady)
        is_pace = (rest < (_JITTER_PACES - 1) * pace) | (is_steady & ~self.gap_is_pause)
        self.gap_unknown_s = np.where(is_pace, 0, rest)
        stalled_s = sum_by(gaps.owner, stalled, size)
        unknown_s = sum_by(gaps.owner, self.gap_unknown_s, size)
        answer_s = np.nan_to_num(scene.ended - scene.first)

        # A client's hold shows as gaps, so it is taken from those first, and from the pace last.
        before_s = scene.ended - scene.arrived - self.queue_s - self.prefill_s
        room_s = np.where(scene.is_timed, answer_s, before_s)
        self.client_s = np.minimum(scene.rows["held_back_s"], room_s).clip(0)
        self.stalled_s = (stalled_s - (self.client_s - unknown_s).clip(0)).clip(0)
        unknown_s = (unknown_s - self.client_s).clip(0)
        self.decode_s = (answer_s - self.client_s - self.stalled_s - unknown_s).clip(0)
        self.gap_share *= ratio(self.stalled_s, stalled_s)[gaps.owner]
        self.gap_beside_s *= ratio(self.stalled_s, stalled_s)[gaps.owner]

    def _split_unseen_answers(self) -> None:
        """An answer that was not streamed was in the steps that streams saw meanwhile."""
        scene, steps = self._scene, self.reads.steps
        is_unseen = ~scene.is_timed & ~np.isnan(self.reads.read_by) & (scene.decodes > 0)
        self.unseen_from = since = np.where(is_unseen, np.fmin(self.turn, scene.ended), scene.ended)
        slow = (1 - ratio(steps.pace, steps.end - steps.start)).clip(0) * ~steps.is_blind
        self.slowing = Curve.of(steps.start, steps.end, slow)
        stalling = Curve.combining(np.multiply, self.slowing, self.reads.reading)
        room_s = scene.ended - scene.arrived - self.queue_s - self.prefill_s - self.client_s
        stalled_s = stalling.area(since, scene.ended, where=is_unseen)
        self.unseen_share = np.minimum(1, ratio(room_s.clip(0), stalled_s))
        stalled_s *= self.unseen_share
        blind = Curve.of(steps.start[steps.is_blind], steps.end[steps.is_blind])
        seen_s = scene.ended - since - blind.area(since, scene.ended, where=is_unseen)
        seen_s -= self.slowing.area(since, scene.ended, where=is_unseen)
        most_s = np.minimum(_UNSEEN_PACE_MARGIN * scene.decodes * scene.pace, room_s - stalled_s)
        self.stalled_s += stalled_s
        self.decode_s += np.minimum(seen_s, most_s).clip(0)
