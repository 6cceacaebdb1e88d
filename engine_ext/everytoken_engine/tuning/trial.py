"""One trial: a kernel at one shape, checked against its reference and timed against stock."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import torch

from everytoken_engine.log import logger, summary
from everytoken_kernels.case import Case, microseconds


class Trial(NamedTuple):
    kernel: str
    name: str  # only for people to read
    checked: Case  # also the key of its settings
    timed: Case | None = None
    # From the timed case and its inputs, stock's call. Without one, only tiles compete.
    peer: Callable[[Any, Any], Callable[[], object]] | None = None
    warm: bool = False  # whether to run it at every start, since no dummy step may reach it


class Result(msgspec.Struct):
    kernel: str
    trial: str
    off: str | None = None  # why stock runs instead
    error: float | None = None
    ours_us: float | None = None
    stock_us: float | None = None
    settings: dict[str, int] = {}
    wrong: bool = False

    @property
    def gain(self) -> float | None:
        """Our speed over stock's, where both were timed."""
        return self.stock_us / self.ours_us if self.stock_us and self.ours_us else None


def run_trial(trial: Trial, *, timed: bool, device: str) -> Result:
    """Untimed, the first settings that are right win. Timed, the fastest do, if they beat stock."""
    torch.manual_seed(0)  # vLLM seeds again before it serves
    result = Result(trial.kernel, trial.name, off="it has no settings for this card")
    check = trial.checked.checker(device)
    racing = trial.timed if timed else None
    inputs = racing.timing_inputs() if racing else []
    for settings in trial.checked.candidates():
        try:
            error = check(settings)
            right = error < trial.checked.tolerance
            ours_us = racing.time(inputs, settings) if racing and right else None
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # mostly a compiler that refuses these tiles
            logger.debug("everytoken: %s failed with %s", trial.name, settings, exc_info=True)
            if result.off:
                result.off = f"it does not run here ({summary(failure)})"
            continue
        if right and (result.off or (ours_us or 0) < (result.ours_us or 0)):
            result = Result(
                trial.kernel, trial.name, error=error, ours_us=ours_us, settings=dict(settings)
            )
        elif result.off:
            result.off, result.wrong = f"it is wrong here (error {error:.1e})", True
            result.error = error if math.isfinite(error) else None
        if right and not racing:
            break
    if racing and trial.peer and result.ours_us:
        try:
            calls = [trial.peer(racing, each) for each in inputs]
            result.stock_us = microseconds(calls, racing.graphed)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:
            logger.debug("everytoken: stock failed in %s", trial.name, exc_info=True)
            result.off = f"stock could not be timed ({summary(failure)})"
        else:
            if result.ours_us >= result.stock_us:
                result.off = f"it is slower here ({result.ours_us:.1f} to {result.stock_us:.1f} us)"
    return result
