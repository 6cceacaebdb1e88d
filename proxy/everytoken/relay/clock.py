"""Unix time that never steps, so that setting the system's clock changes no figure of a run."""

import time

# Unlike the plain monotonic clock, it goes on while the machine sleeps.
_STEADY = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
_NOTICED_STEP_S = 1.0


class Clock:
    def __init__(self) -> None:
        self._origin_s = time.time() - time.clock_gettime(_STEADY)
        self._offset_s = 0.0

    def now(self) -> float:
        return self._origin_s + time.clock_gettime(_STEADY)

    def new_offset_s(self) -> float | None:
        """How far the system's clock is ahead, if it has been set since the last call."""
        before, wall, after = self.now(), time.time(), self.now()
        if before - _NOTICED_STEP_S < wall - self._offset_s < after + _NOTICED_STEP_S:
            return None
        self._offset_s = wall - after
        return self._offset_s
