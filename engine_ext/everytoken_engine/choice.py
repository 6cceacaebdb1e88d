"""Runs the trials on this card, and keeps the outcome so that later starts give the same text."""

import contextlib
import hashlib
import math
import os
from pathlib import Path

import msgspec
import torch
import triton
import vllm

import everytoken_kernels
from everytoken_engine import logger
from everytoken_engine.settings import ATTENTION, EIGHT_BIT, Request
from everytoken_engine.survey import Survey
from everytoken_engine.trials import Trial, trials
from everytoken_kernels.card import Settings
from everytoken_kernels.case import microseconds

# Fusions decide which projections there are, so they come before them.
_ORDER = (*ATTENTION, "gdn_prefill", "fusions", "linear", EIGHT_BIT)
_SHAPE_BY_SHAPE = ("linear", EIGHT_BIT)


class Result(msgspec.Struct):
    kernel: str
    trial: str
    off: str | None = None  # why stock runs instead
    error: float | None = None
    ours_us: float | None = None
    stock_us: float | None = None
    settings: dict[str, int] = {}
    wrong: bool = False


class Choice(msgspec.Struct):
    machine: dict[str, str]
    model: str
    request: str
    results: list[Result]
    schema: int = 1

    def settings(self) -> dict[str, Settings]:
        """Of the trials that won."""
        return {each.trial: each.settings for each in self.results if not each.off}

    def uses(self, kernel: str) -> bool:
        return any(each.kernel == kernel and not each.off for each in self.results)

    def describe(self, kernel: str) -> str:
        results = [each for each in self.results if each.kernel == kernel]
        lost = [each for each in results if each.off]
        if not results or len(lost) == len(results):
            return f"stock, because {lost[0].off if lost else 'the model has no use for it'}"
        text = f"on, error {max(each.error or 0 for each in results if not each.off):.1e}"
        gains = [r.stock_us / r.ours_us for r in results if r.stock_us and r.ours_us and not r.off]
        if gains:
            text += f", {' to '.join(dict.fromkeys(f'{f(gains):.2f}' for f in (min, max)))}x stock"
        return text + (f"; stock for {', '.join(each.trial for each in lost)}" if lost else "")


def machine() -> dict[str, str]:
    """What a saved choice depends on, besides the model."""
    source = hashlib.sha256()
    for package in (everytoken_kernels.__file__, __file__):
        for path in sorted(Path(package).parent.rglob("*.py")):
            source.update(path.read_bytes())
    return {
        "card": torch.cuda.get_device_name() if torch.cuda.is_available() else "none",
        "runtime": f"ROCm {torch.version.hip}"
        if torch.version.hip
        else f"CUDA {torch.version.cuda}",
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "vllm": vllm.__version__,
        "kernels": source.hexdigest()[:12],
    }


def folder() -> Path:
    return Path(vllm.envs.VLLM_CACHE_ROOT) / "everytoken"


def load(path: Path) -> Choice | None:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        choice = msgspec.json.decode(path.read_bytes(), type=Choice)
        return choice if choice.schema == 1 else None
    return None


def _summary(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1][:200]}"


def run_trial(kernel: str, trial: Trial, timed: bool, device: str) -> Result:
    """Untimed, the first settings that are right win. Timed, the fastest do, if they beat stock."""
    result = Result(kernel, trial.name, "it has no settings for this card")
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
                result.off = f"it does not run here ({_summary(failure)})"
            continue
        if right and (result.off or (ours_us or 0) < (result.ours_us or 0)):
            result = Result(kernel, trial.name, None, error, ours_us, None, dict(settings))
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
            result.off = f"stock could not be timed ({_summary(failure)})"
        else:
            if result.ours_us >= result.stock_us:
                result.off = f"it is slower here ({result.ours_us:.1f} to {result.stock_us:.1f} us)"
    return result


def _switch_off(results: list[Result], kernel: str, reason: str) -> None:
    for each in results:
        if each.kernel == kernel:
            each.off = each.off or reason


def run_trials(survey: Survey, request: Request, device: str) -> list[Result]:
    results: list[Result] = []
    for kernel in (name for name in _ORDER if name in request.kernels):
        if kernel in survey.obstacles:
            results.append(Result(kernel, kernel, survey.obstacles[kernel]))
            continue
        logger.info("everytoken: trying %s on this card", kernel)
        fused = any(each.kernel == "fusions" and not each.off for each in results)
        own = []
        for trial in trials(kernel, survey, request, fused):
            torch.manual_seed(0)  # vLLM seeds again before it serves
            own.append(run_trial(kernel, trial, request.timed, device))
        results += own
        lost = next((each.off for each in own if each.off), None)
        # Stock Triton can serve a batch size of decode that we lose, on the same cache.
        apart = kernel == "decode_attention" and survey.stock_attention == "TRITON_ATTN"
        if lost and not apart and kernel not in _SHAPE_BY_SHAPE:
            _switch_off(results, kernel, lost)
    decodes = any(each.kernel == "decode_attention" and not each.off for each in results)
    if request.timed and survey.stock_attention != "TRITON_ATTN" and not decodes:
        _switch_off(
            results, "prefill_attention", f"decode needs {survey.stock_attention}'s backend"
        )
    return results


def choose(survey: Survey, request: Request, model: str, device: str) -> Choice:
    """The saved choice for this machine, model and request, or else a new one."""
    here = machine()
    key = hashlib.sha256(repr((here, survey, request)).encode()).hexdigest()[:16]
    path = folder() / f"choice-{key}.json"
    if saved := load(path):
        logger.info("everytoken: using the choice of kernels saved in %s", path)
        return saved
    try:
        choice = Choice(here, model, str(request), run_trials(survey, request, device))
    except torch.OutOfMemoryError:  # not saved: the next start may have more room
        reason = "the card has too little free memory for the trials"
        return Choice(
            here, model, str(request), [Result(name, name, reason) for name in request.kernels]
        )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(msgspec.json.format(msgspec.json.encode(choice)))
        partial.replace(path)
    except OSError as error:
        logger.warning("everytoken: the next start will choose again, and may differ: %s", error)
    return choice
