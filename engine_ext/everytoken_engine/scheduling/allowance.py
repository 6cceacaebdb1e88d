"""How much a step may read, so that it ends within the gap."""

from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

from everytoken_engine.scheduling.floors import Cliff, Floor
from everytoken_engine.scheduling.forecast import Forecast, Shape, tokens_within
from everytoken_engine.scheduling.stopwatch import Lap, Stopwatch, Timing, Weight

LEAST_TOKENS = 16

_LEAST_MARGIN = 0.04  # of the gap, left for steps that run long
_OVER_THE_FLOOR = 1.1  # a step may always take this much of its floor,
_OVER_A_LOST_GAP = 1.25  # and up to this much of the smallest step, where that is too long
_OVER_THE_DEPTH = 1.25  # and of what its depth costs, which a smaller step would not save
_FREEZE = 1.3  # an overrun that no margin is meant to cover
_NEAR = 1.12
_GROWTH = 2  # over the most that has been seen to fit
_WORTH_A_CLIFF = 1.25
_PROBES = 4  # smallest steps in a row, of which the last is hidden by the step after it
_STEPS_BETWEEN_PROBES = 16
_STEPS_OF_AN_EXCUSE = 128  # for which a floor may justify steps beyond the gap
_DECODES_A_LESSON = 8
_CARD_BOUND_TOKENS = 1024


class Limits(NamedTuple):
    seconds: float
    free_s: float  # the step takes this long anyway
    tokens: int
    pairs: float
    cliff: int  # tokens, beyond which the step would be a trial; 0 if there is no such limit


class Allowance:
    def __init__(self, max_gap_s: float, *, graph_tokens: int) -> None:
        self.forecast = Forecast()
        self._max_gap_s, self._graph_tokens = max_gap_s, graph_tokens
        self._stopwatch = Stopwatch()
        self._floors = {True: Floor(), False: Floor()}  # by whether a graph holds the step
        self._cliff = Cliff()
        self._overruns: deque[float] = deque(maxlen=32)  # of full steps, over their forecasts
        self._fitted_tokens, self._fitted_pairs = 2.0 * LEAST_TOKENS, 0.0
        self._probes = self._late_in_a_row = self._decodes = 0
        self._since_probe = _STEPS_OF_AN_EXCUSE
        self._was_above_floor = False

    @property
    def overlaps(self) -> bool:
        return self._stopwatch.overlaps

    def floor_s(self, decodes: Shape) -> float:
        return self._floor(decodes).seconds(self.forecast.seconds(decodes))

    def least_s(self, decodes: Shape) -> float:
        """The smallest step that reads a prompt."""
        smallest = decodes.with_read(offset=0, tokens=LEAST_TOKENS)
        return max(self.floor_s(decodes), self.forecast.seconds(smallest))

    def limits(self, decodes: Shape) -> Limits:
        """Ask once for each paced step that has a prompt to read."""
        floor_s = self.floor_s(decodes)
        seconds = self._limit_s(decodes)
        tokens = int(_GROWTH * self._fitted_tokens)
        in_graph, cliff = self._graph_tokens - decodes.tokens, 0
        if self._is_time_to_probe(decodes, seconds):
            tokens = LEAST_TOKENS
        elif in_graph >= LEAST_TOKENS and not self._cliff.is_passable:
            cliff = in_graph
            tokens = tokens if self._cliff.may_try() else min(tokens, in_graph)
        pairs = _GROWTH * max(self._fitted_pairs, tokens**2)
        return Limits(seconds=seconds, free_s=floor_s, tokens=tokens, pairs=pairs, cliff=cliff)

    def tokens(self, shape: Shape, limits: Limits, *, offset: int, is_scored: bool) -> int:
        """How many more the step may read, from that depth."""
        room_s = limits.seconds - self.forecast.seconds(shape)
        if not shape.reading:
            room_s = max(room_s, _OVER_THE_DEPTH * self.forecast.depth_s(offset))
        most = min(
            limits.tokens - shape.reading,
            self.forecast.tokens_in(room_s, offset=offset, is_scored=is_scored),
            tokens_within(limits.pairs - shape.pairs, offset=offset, per_token=0, per_pair=1),
        )
        if shape.reading + most < _WORTH_A_CLIFF * limits.cliff:
            return min(most, limits.cliff - shape.reading)
        return most

    def planned(
        self, key: Hashable, shape: Shape, now: float, *, is_paced: bool, has_images: bool
    ) -> None:
        decodes, limit_s = Shape(shape.decoding, shape.context), None
        if is_paced:
            deep_s = _OVER_THE_DEPTH * self.forecast.depth_s(shape.depths)
            limit_s = max(self._limit_s(decodes), self.forecast.seconds(decodes) + deep_s)
        weight = Weight(
            has_images=has_images,
            reads=shape.reading > 0,
            is_uncaptured=shape.tokens > self._graph_tokens,
            likely_s=self.forecast.seconds(shape),
        )
        lap = Lap(key=key, shape=shape, weight=weight, planned_at=now, limit_s=limit_s)
        if is_paced and self._is_beyond_cliff(lap) and not self._cliff.is_passable:
            self._cliff.tried()
        self._stopwatch.start(lap)

    def ended(self, key: Hashable, now: float) -> Timing | None:
        timing = self._stopwatch.stop(key, now)
        if timing and timing.cost_s and timing.lap.shape.reading:
            self._learn_read(timing.lap, timing.cost_s, timing.hidden_s)
        elif timing and timing.cost_s:
            self._learn_decode(timing.lap, timing.cost_s)
        return timing

    def _floor(self, decodes: Shape) -> Floor:
        return self._floors[decodes.decoding + LEAST_TOKENS <= self._graph_tokens]

    def _is_beyond_cliff(self, lap: Lap) -> bool:
        return lap.weight.is_uncaptured and lap.shape.decoding + LEAST_TOKENS <= self._graph_tokens

    def _limit_s(self, decodes: Shape) -> float:
        least_s = self.least_s(decodes)
        if least_s > self._max_gap_s:
            return least_s * min(_OVER_A_LOST_GAP, _OVER_THE_FLOOR * least_s / self._max_gap_s)
        overrun = sorted(self._overruns)[-3] if len(self._overruns) > 8 else 1.1
        margin = max(_LEAST_MARGIN, 1 - 1 / overrun)
        return max(self._max_gap_s * (1 - margin), _OVER_THE_FLOOR * self.floor_s(decodes))

    def _is_time_to_probe(self, decodes: Shape, limit_s: float) -> bool:
        self._since_probe += 1
        is_known = self._floor(decodes).is_known
        if is_known and self._late_in_a_row >= 3:
            is_due = self._since_probe > _STEPS_BETWEEN_PROBES
        else:  # where steps cannot be made small, the floor is never known
            is_wanted = not is_known or limit_s > self._max_gap_s
            is_due = is_wanted and self._since_probe > _STEPS_OF_AN_EXCUSE
        if is_due:
            self._probes, self._since_probe = _PROBES, 0
        self._probes -= 1
        return self._probes >= 0

    def _learn_decode(self, lap: Lap, seconds: float) -> None:
        self._decodes += 1
        if self._decodes < 4 * _DECODES_A_LESSON or self._decodes % _DECODES_A_LESSON == 0:
            self.forecast.learn(lap.shape, seconds, is_paced=True, is_bound=False)

    def _learn_read(self, lap: Lap, seconds: float, hidden_s: float) -> None:
        shape, likely_s, is_paced = lap.shape, lap.weight.likely_s, lap.limit_s is not None
        decodes = Shape(shape.decoding, shape.context)
        floor, decode_s = self._floor(decodes), self.forecast.seconds(decodes)
        is_smallest = shape.reading < 2 * LEAST_TOKENS
        limit_s = lap.limit_s or self._max_gap_s
        is_late = seconds > max(limit_s, self._max_gap_s)
        is_trial = is_paced and self._is_beyond_cliff(lap) and not self._cliff.is_passable
        if not self._is_beyond_cliff(lap):
            floor.saw(seconds, decode_s=decode_s, likely_s=likely_s, is_smallest=is_smallest)
        elif not is_late or is_trial or (is_paced and shape.tokens < 2 * self._graph_tokens):
            # A much larger step that is late was only too large.
            self._cliff.saw(seconds, limit_s=max(_NEAR * likely_s, limit_s))

        # A step that is small, or near its floor, says little of what a full one takes the card.
        floor_s = floor.seconds(decode_s)
        if is_paced:
            is_full = likely_s - decode_s > (limit_s - decode_s) / 2
            is_bound = is_trial or seconds < _NEAR * floor_s or not (is_full or is_late)
            is_bound |= is_smallest and not floor.is_known
            # Where the host sets the time, one long step is more likely its hiccup than the card's.
            was_above, self._was_above_floor = self._was_above_floor, not is_bound
            is_bound |= 2 * floor_s > limit_s and not was_above
            self._late_in_a_row = self._late_in_a_row + 1 if is_late else 0
            overrun = seconds / max(likely_s, floor_s)
            if is_full and not is_trial and overrun < _FREEZE:
                self._overruns.append(overrun)
        else:
            is_bound = shape.reading < _CARD_BOUND_TOKENS or seconds < 2 * floor_s
        card_s = max(seconds, min(likely_s, seconds + hidden_s))
        if is_paced and is_bound and is_full and shape.reading < 8 * LEAST_TOKENS:
            # Rounded down to fit the forecast, it would never show that to be too high.
            shape = shape._replace(reading=shape.reading + LEAST_TOKENS)
        self.forecast.learn(shape, card_s, is_paced=is_paced, is_bound=is_bound)
        fitted = min(1.0, limit_s / seconds)
        self._fitted_tokens = max(self._fitted_tokens, fitted * lap.shape.reading)
        self._fitted_pairs = max(self._fitted_pairs, fitted * shape.pairs)
