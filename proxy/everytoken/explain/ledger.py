"""Where each request's time went in one scene, and who caused its waits."""

from typing import Literal, NamedTuple

import numpy as np

from everytoken.explain.curve import Bools, Curve, Floats, Ints, ratio, sum_by
from everytoken.explain.reads import find_reads, slack
from everytoken.explain.scene import Scene
from everytoken.explain.steps import find_pauses, find_steps

Part = Literal["queue", "stalled"]
Cause = Literal["prefill", "recompute", "slot"]

# A request that waited less than this in all, or less than a few decode steps, blames nobody.
LEAST_WAIT_S, _LEAST_WAIT_PACES = 0.3, 3
# Short prefills alone must add up to more: vLLM can take 0.15 s to launch even the shortest.
_LEAST_SHORT_WAITS_S = 1.0
_JITTER_PACES = 4  # a shorter gap that no prefill explains is part of the pace


class Charge(NamedTuple):
    """One stretch of a request's wait, of which `culprit` caused `seconds`."""

    culprit: int
    part: Part
    cause: Cause
    start: float
    end: float
    seconds: float


class Ledger:
    """Arrays have an entry for each of the scene's requests, unless named for its gaps."""

    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        self.gap_is_pause = find_pauses(scene)
        self.reads = find_reads(scene, find_steps(scene, self.gap_is_pause), self.gap_is_pause)
        self._reading = Curve.of(self.reads.start, self.reads.end)
        self.read_s = sum_by(self.reads.owner, self.reads.end - self.reads.start, len(scene))
        self._split_the_wait()
        self._split_the_answer()
        waited_s = self._queue_share * (self._behind_s + self.slot_s) + self.stalled_s
        least_s = np.where(self._met_an_incident(), LEAST_WAIT_S, _LEAST_SHORT_WAITS_S)
        least_s = np.maximum(least_s, _LEAST_WAIT_PACES * scene.pace)
        self.suffered_s = np.where(scene.is_subject & (waited_s >= least_s), waited_s, 0.0)

    def _met_an_incident(self) -> Bools:
        """Whether it found the batch full, or was there while another's long prompt was read."""
        scene, reads = self.scene, self.reads
        is_long = self.read_s >= LEAST_WAIT_S
        of_long = is_long[reads.owner]
        long_s = Curve.of(reads.start[of_long], reads.end[of_long]).area(scene.arrived, scene.ended)
        met: Bools = (long_s - self._own_s * is_long > scene.pace) | (self.slot_s > 0)
        return met

    def _split_the_wait(self) -> None:
        """From the arrival to the first token: `queue_s` and `prefill_s`."""
        scene, reads, steps = self.scene, self.reads, self.reads.steps
        arrived, rows = scene.arrived, scene.rows
        self._turn = turn = np.where(
            rows["is_served"], np.fmin(reads.read_by, scene.ended), arrived
        ).clip(arrived)
        inside = np.minimum(reads.end, turn[reads.owner])
        inside -= np.maximum(reads.start, arrived[reads.owner])
        self._own_read_s = inside.clip(0)
        self._own_s = own_s = sum_by(reads.owner, self._own_read_s, len(scene))
        self._behind_s = (self._reading.area(arrived, turn) - own_s).clip(0)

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
            self._reading,
        )
        stuck = Curve.combining(lambda a, b: a * (b == 0), frozen, self._reading)

        # It waited for room if its turn came only when another request had ended.
        decoding_s = self._decoding.area(arrived, turn)
        freed = self._decoding.last_above_zero(turn - 2 * scene.pace) - slack(scene.pace)
        ends = np.sort(scene.ended[was_read])
        is_let_in = np.searchsorted(ends, freed) < np.searchsorted(ends, turn - scene.pace / 2)
        reported_s = rows["queue_s"]
        is_reported = ~np.isnan(reported_s)
        is_full = (is_let_in & scene.is_timed) | (reported_s > self._behind_s + slack(scene.pace))
        self.slot_s = np.where(is_full & (decoding_s > slack(scene.pace)), decoding_s, 0.0)
        inferred_s = self._behind_s + self.slot_s

        # The engine's clock starts only when the step that was under way has ended.
        step = np.minimum(np.searchsorted(steps.end, arrived), len(steps.end) - 1)
        is_under_way = ~steps.is_blind[step] & (steps.start[step] + 2 * scene.pace < arrived)
        under_way_s = np.where(is_under_way, self._reading.area(arrived, steps.end[step]), 0)
        wait_s = np.where(scene.is_timed, turn, scene.ended) - arrived
        reported_s = np.maximum(reported_s, np.minimum(under_way_s, self._behind_s))
        self.queue_s = np.minimum(wait_s, np.where(is_reported, reported_s, inferred_s))
        self._queue_share = np.minimum(1, ratio(self.queue_s, inferred_s))

        rest_s = wait_s - self.queue_s
        likely_s = np.minimum(rest_s - stuck.area(arrived, turn), reads.most_s).clip(own_s)
        prefill_s = np.where(scene.is_timed, np.where(is_reported, rest_s, likely_s), own_s)
        self.prefill_s = np.minimum(rest_s, prefill_s)

    def _split_the_answer(self) -> None:
        """From the first token to the end: `decode_s`, `stalled_s` and `client_s`."""
        scene, gaps, size = self.scene, self.scene.gaps, len(self.scene)
        length, pace = gaps.end - gaps.start, scene.pace[gaps.owner]
        self._gap_share = np.where(self.gap_is_pause, 0, 1 - pace / length)
        stalled = self._gap_share * self._reading.area(gaps.start, gaps.end).clip(0, length)
        rest = (length - pace - stalled).clip(0)
        is_pace = (rest < (_JITTER_PACES - 1) * pace) | (gaps.is_steady & ~self.gap_is_pause)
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
        self._gap_share *= ratio(self.stalled_s, stalled_s)[gaps.owner]

    def caused(self) -> tuple[Floats, Floats]:
        """The delay that each request caused to the subjects: by its reads, and by its slot."""
        scene, gaps, reads = self.scene, self.scene.gaps, self.reads
        blames = self.suffered_s > 0
        share = self._queue_share * blames
        felt = Curve.of(
            np.append(scene.arrived, gaps.start),
            np.append(self._turn, gaps.end),
            np.append(share, self._gap_share * blames[gaps.owner]),
        )
        by_read = felt.area(reads.start, reads.end) - self._own_read_s * share[reads.owner]
        shut_out = Curve.of(scene.arrived, self._turn, share * (self.slot_s > 0))
        each = Curve.combining(
            lambda waiting, decoding, holders: ratio(waiting * decoding, holders),
            shut_out,
            self._decoding,
            self._holders,
        )
        return sum_by(reads.owner, by_read.clip(0), len(scene)), each.area(
            self._admitted, scene.ended
        )

    def _behind(self, victim: int, part: Part, span: Floats, share: float) -> list[Charge]:
        reads = self.reads
        charges = []
        first, last = np.searchsorted(reads.end, span[0]), np.searchsorted(reads.start, span[1])
        for read in range(first, last):
            start, end = max(span[0], reads.start[read]), min(span[1], reads.end[read])
            if reads.owner[read] != victim and end > start and share > 0:
                charges.append(
                    Charge(
                        culprit=int(reads.owner[read]),
                        part=part,
                        cause="recompute" if reads.is_again[read] else "prefill",
                        start=float(start),
                        end=float(end),
                        seconds=float((end - start) * share),
                    )
                )
        return charges

    def charges(self, victims: Ints) -> list[list[Charge]]:
        scene, gaps = self.scene, self.scene.gaps
        each = Curve.combining(ratio, self._decoding, self._holders)
        everyones = []
        for victim in victims.tolist():
            charges: list[Charge] = []
            everyones.append(charges)
            if not self.suffered_s[victim]:
                continue
            wait = np.array([scene.arrived[victim], self._turn[victim]])
            share = float(self._queue_share[victim])
            charges += self._behind(victim, "queue", wait, share)
            for gap in np.flatnonzero(gaps.owner == victim):
                span = np.array([gaps.start[gap], gaps.end[gap]])
                charges += self._behind(victim, "stalled", span, self._gap_share[gap])
            if self.slot_s[victim]:
                holders = np.flatnonzero((self._admitted < wait[1]) & (scene.ended > wait[0]))
                starts = self._admitted[holders].clip(wait[0])
                ends = np.minimum(scene.ended[holders], wait[1])
                held = zip(holders, starts, ends, each.area(starts, ends) * share, strict=True)
                charges += [
                    Charge(int(holder), "queue", "slot", float(start), float(end), float(seconds))
                    for holder, start, end, seconds in held
                ]
        return everyones
