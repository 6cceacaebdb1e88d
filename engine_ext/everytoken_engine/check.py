"""Runs real layers through stock and through ours, and finds the kernels that differ.

Trials make their own weights, so only this can show how a build stores and uses the real ones.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

from everytoken_engine.log import logger, summary
from everytoken_engine.models.loaded import TRANSPOSED_HINT, Model
from everytoken_engine.operations import operations
from everytoken_engine.operations.operation import SAMPLE_STEPS, SAMPLE_TOKENS, Operation, Sample
from everytoken_engine.settings import Request
from everytoken_engine.tuning.choice import Choice
from everytoken_engine.tuning.trial import Result

T = TypeVar("T")


@torch.inference_mode()
def attach_and_check(model: Model, request: Request, choice: Choice) -> Result | None:
    """Returns the first kernel that does not give stock's answer, on any rank."""
    steps = []
    for operation in operations(model.shapes, request):
        samples = _attempt(partial(_samples, operation, model, choice))
        if not isinstance(samples, str):
            steps.append((operation, samples))
        elif kernel := next(filter(choice.uses, operation.obstacles(model)), None):
            return Result(kernel, kernel, off=f"no layer could be set up to check it ({samples})")
    by_stock = {
        sample: _attempt(partial(sample.run, (1,) * SAMPLE_TOKENS))
        for _, samples in steps
        for sample in samples
    }
    for operation, samples in steps:
        failure = _attempt(partial(operation.attach, model, choice)) if samples else None
        for sample in samples:
            ours = _attempt(partial(sample.run, SAMPLE_STEPS)) if failure is None else failure
            here = _compare(sample, stock=by_stock[sample], ours=ours)
            if differing := next(filter(None, model.engine.from_each_rank(here)), None):
                return differing
    return None


def _samples(operation: Operation, model: Model, choice: Choice) -> list[Sample]:
    return list(operation.samples(model, choice))


def _attempt(work: Callable[[], T]) -> T | str:
    """Its result, or else why it failed."""
    try:
        return work()
    except Exception as failure:
        logger.debug("everytoken: a check failed", exc_info=True)
        return summary(failure)


def _compare(
    sample: Sample, *, stock: torch.Tensor | str, ours: torch.Tensor | str
) -> Result | None:
    result = Result(sample.kernel, sample.kernel)
    if isinstance(stock, str):
        result.off = f"{sample.layer} could not be run alone to check it ({stock})"
    elif isinstance(ours, str):
        result.off = f"it fails on {sample.layer} ({ours}). {TRANSPOSED_HINT}"
    else:
        ours, stock = ours.float(), stock.float()
        distance = (ours - stock).norm() if ours.shape == stock.shape else torch.inf
        error = float(distance / stock.norm().clamp_min(1e-20))
        logger.debug("everytoken: on %s, %s is %.1e from stock", sample.layer, sample.kernel, error)
        if error <= sample.tolerance:
            return None
        result.off = f"on {sample.layer} it differs from stock by {error:.1e}. {TRANSPOSED_HINT}"
        result.wrong = True
    return result
