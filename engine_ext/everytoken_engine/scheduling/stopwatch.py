"""From the times at which results came to what each step cost.

Under asynchronous scheduling the host launches a step before it takes the result of the one before.
So the wait for a result is its own step's time on the card, or the next step's launch. It is the
heavier of the two steps that is to blame.
"""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from everytoken_engine.scheduling.forecast import Shape

_CLEARLY_MORE, _MUCH_LESS, _STALLED = 1.15, 0.6, 1.3


class Weight(NamedTuple):
    has_images: bool
    reads: bool
    is_uncaptured: bool
    likely_s: float  # on the card

    def exceeds(self, other: "Weight") -> bool:
        if self[:3] != other[:3]:
            return self[:3] > other[:3]
        return self.likely_s > _CLEARLY_MORE * other.likely_s


class Before(NamedTuple):
    """The step whose result was taken after a step's launch, and how long that was waited for."""

    gap_s: float
    weight: Weight


@dataclass(slots=True)
class Lap:
    """A step under way."""

    key: Hashable
    shape: Shape
    weight: Weight
    planned_at: float
    limit_s: float | None  # None if no stream waits for it
    before: Before | None = None


class Timing(NamedTuple):
    lap: Lap
    gap_s: float  # since the result before
    cost_s: float | None = None  # None if the steps around it hid that
    hidden_s: float = 0.0  # by how much more the card may have fallen behind the host, unseen


class Stopwatch:
    def __init__(self) -> None:
        self._laps: deque[Lap] = deque()
        self._last_result_at = 0.0
        self._reads_in_a_row = 0
        self.overlaps = False

    def start(self, lap: Lap) -> None:
        if self._laps:
            self.overlaps = True
        elif lap.limit_s is None:  # the engine may have been idle
            self._last_result_at = lap.planned_at
        self._laps.append(lap)

    def stop(self, key: Hashable, now: float) -> Timing | None:
        if not any(lap.key == key for lap in self._laps):
            return None
        while (lap := self._laps.popleft()).key != key:
            pass
        gap_s, self._last_result_at = now - self._last_result_at, now
        self._reads_in_a_row = self._reads_in_a_row + 1 if lap.shape.reading else 0
        if lap.before and lap.before.gap_s > _STALLED * lap.before.weight.likely_s:
            self._reads_in_a_row = 0  # the card ran dry, so the next results can come early
        after = self._laps[0] if self._laps else None
        if after:
            after.before = Before(gap_s, lap.weight)
        cost_s = _cost_s(lap, gap_s, after)
        if not cost_s or lap.weight.has_images:
            return Timing(lap, gap_s)
        if not (after and after.weight.reads and lap.before):
            return Timing(lap, gap_s, cost_s)
        # The card can be one launch behind before a result is late. A run of steps hides that much
        # in all, and a step that follows a light one hides it alone.
        has_caught_up = lap.before.weight.likely_s < _MUCH_LESS * lap.weight.likely_s
        run = 1 if has_caught_up else self._reads_in_a_row
        return Timing(lap, gap_s, cost_s, cost_s / max(1, run))


def _cost_s(lap: Lap, gap_s: float, after: Lap | None) -> float | None:
    if after and after.weight.exceeds(lap.weight):
        return None
    if not (before := lap.before):
        return gap_s
    is_last = not after or lap.weight.exceeds(after.weight)
    if before.weight.exceeds(lap.weight):
        return None if is_last else gap_s
    if lap.weight.reads and not (before.weight.reads or (after and after.weight.reads)):
        # Alone among decodes, it had both waits, and ran on the card while it was launched.
        return max(gap_s, before.gap_s, gap_s + before.gap_s - before.weight.likely_s)
    return max(gap_s, before.gap_s) if is_last or lap.weight.exceeds(before.weight) else gap_s
