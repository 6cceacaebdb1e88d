"""What a step with a prompt in it takes, however little it reads: the host has to launch it.

Below that floor a smaller step shortens no gap, and only slows the prompt. Beyond the largest
captured graph the floor may be much higher. Both are found by trying, and tried again as rarely
as will do.
"""

from collections import deque
from statistics import median_low

_SAMPLES = 3
_UNEXPLAINED = 1.5
_FIRST_PATIENCE, _MOST_PATIENCE = 1024, 16_384  # paced steps between two trials
_STEPS_AFTER_A_FALL = 64  # or after a trial that failed narrowly
_BEYOND_DOUBT = 1.3


class Floor:
    """That of the smallest steps."""

    def __init__(self) -> None:
        self._smallest: deque[tuple[float, float]] = deque(maxlen=_SAMPLES)
        self._any_s: deque[float] = deque(maxlen=2 * _SAMPLES + 1)

    @property
    def is_known(self) -> bool:
        return len(self._smallest) == _SAMPLES

    def saw(self, seconds: float, *, decode_s: float, likely_s: float, is_smallest: bool) -> None:
        self._any_s.append(seconds)
        if is_smallest:  # if the card's work explains its time, the forecast is the better guide
            floor_s = seconds if seconds > _UNEXPLAINED * likely_s else 0.0
            self._smallest.append((floor_s, seconds - decode_s))

    def seconds(self, decode_s: float) -> float:
        """A floor that was measured beside a larger batch may have been that batch's own time."""
        if not self.is_known:
            return 0.0
        measured_s = median_low(min(whole, decode_s + more) for whole, more in self._smallest)
        return min(measured_s, median_low(self._any_s))


class Cliff:
    """Whether steps that are too large for a captured graph can be short enough."""

    def __init__(self) -> None:
        self._were_late: deque[bool] = deque(maxlen=2 * _SAMPLES - 1)
        self._patience = _FIRST_PATIENCE
        self._wait = 0
        self.is_passable = False

    def saw(self, seconds: float, *, limit_s: float) -> None:
        is_late = seconds > limit_s
        if not self.is_passable:
            if seconds < _BEYOND_DOUBT * limit_s:
                self._wait = min(self._wait, _STEPS_AFTER_A_FALL)
            self.is_passable = not is_late
            self._were_late.clear()
        elif self._were_late.count(True) >= _SAMPLES - 1 and is_late:
            self.is_passable, self._wait = False, _STEPS_AFTER_A_FALL
        else:
            self._were_late.append(is_late)
            if not is_late:
                self._patience = max(_FIRST_PATIENCE, self._patience - 1)

    def may_try(self) -> bool:
        """Ask once for each step."""
        self._wait -= 1
        return self._wait < 0

    def tried(self) -> None:
        self._wait = self._patience
        self._patience = min(_MOST_PATIENCE, 2 * self._patience)
