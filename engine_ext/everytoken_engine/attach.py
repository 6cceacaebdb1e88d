"""Chooses the kernels for a loaded model, attaches them, and checks them on its real layers."""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from everytoken_engine import logger
from everytoken_engine.compat.engine import Engine
from everytoken_engine.models.loaded import TRANSPOSED_HINT, Model
from everytoken_engine.operations import choose, operations, projections
from everytoken_engine.operations.attention import attention_obstacle
from everytoken_engine.operations.operation import SAMPLE_STEPS, SAMPLE_TOKENS, Sample
from everytoken_engine.settings import ATTENTION, EIGHT_BIT, Request, first_unsupported
from everytoken_engine.tuning.choice import Choice
from everytoken_engine.tuning.store import Tuner, machine
from everytoken_engine.tuning.trial import Result, summary
from everytoken_engine.worker import stay_stock
from everytoken_kernels.case import DTYPES
from everytoken_kernels.linear.kernel import ROW_LIMITS


def start(worker: Any, request: Request, *, interpreted: bool) -> Callable[[], None] | None:
    """Returns what warms the kernels up, if any is in use."""
    try:
        engine = Engine(worker)
        has_kernels = engine.device != "cpu" or interpreted
        dtype = engine.limits.dtype
        features = engine.features() | {f"torch.{dtype}": has_kernels and dtype not in DTYPES}
        obstacle = first_unsupported(features)
        if not obstacle:
            model = Model(engine, int8_cache=request.int8_cache)
            ruled_out = _obstacles(model, request)
    except (AttributeError, TypeError, KeyError) as failure:  # a build that we have not seen
        logger.debug("everytoken: the model could not be read", exc_info=True)
        obstacle = f"this build's model could not be read ({summary(failure)})"
    if obstacle:
        stay_stock(request, because=obstacle)
    elif not has_kernels:
        _attach_references(model, request, ruled_out)
    elif _attach_kernels(model, request, ruled_out):
        return partial(_warm_up, model)
    return None


def _obstacles(model: Model, request: Request) -> dict[str, Result]:
    return {
        kernel: Result(kernel, kernel, off=reason)
        for operation in operations(model.shapes, request)
        for kernel, reason in operation.obstacles(model).items()
        if reason
    }


def _attach_references(model: Model, request: Request, ruled_out: dict[str, Result]) -> None:
    """Without a card only the settings that change precision mean anything."""
    if request.int8_cache:
        if obstacle := attention_obstacle(model):
            request.refuse_int8_cache(obstacle)
        for layer in model.attention:
            model.engine.use_int8_cache(layer)
        logger.info("everytoken: the KV cache is INT8")
    logger.info("everytoken: kernels in use: none, because there is no card")
    if request.prefill and EIGHT_BIT in ruled_out:
        logger.info("everytoken: %s: stock, because %s", EIGHT_BIT, ruled_out[EIGHT_BIT].off)
    elif request.prefill:
        count = projections.attach_references(model, request.prefill)
        logger.info(
            "everytoken: in steps of %d tokens or more, %d projections multiply in %s",
            model.shapes.eight_bit_tokens,
            count,
            request.prefill,
        )


def _attach_kernels(model: Model, request: Request, ruled_out: dict[str, Result]) -> bool:
    """Whether any is in use. A kernel that differs from stock is ruled out, and we choose again."""
    engine, tuner = model.engine, None
    if engine.is_first_rank:
        tuner = Tuner(
            shapes=model.shapes, request=request, model=engine.model_name, device=engine.device
        )
    while True:
        choice = engine.from_first_rank(
            _choose(model, request, ruled_out, tuner) if tuner else None
        )
        if not (differing := _attach_and_check(model, request, choice)):
            break
        engine.patches.close()
        for kernel in ATTENTION if differing.kernel in ATTENTION else [differing.kernel]:
            ruled_out[kernel] = Result(
                kernel, kernel, off=differing.off, error=differing.error, wrong=differing.wrong
            )
    if tuner:
        tuner.save(choice)
    choice.warm_up(engine.device)
    gc.collect()
    torch.cuda.empty_cache()
    engine.reseed()

    for kernel in ATTENTION:
        if loss := choice.first_loss(kernel):
            request.refuse_int8_cache(f"{kernel}: {loss}")
    if request.int8_cache:
        logger.info("everytoken: the KV cache is INT8")
    for kernel in request.kernels:
        logger.info("everytoken: %s: %s", kernel, choice.describe(kernel))
    used = [kernel for kernel in request.kernels if choice.uses(kernel)]
    logger.info("everytoken: kernels in use: %s", ", ".join(used) or "none")
    lost = [each.trial for each in choice.results if each.off]
    engine.key_compile_cache(f"{machine()['kernels']} {request} {used} {lost}")
    return bool(used)


def _choose(model: Model, request: Request, ruled_out: dict[str, Result], tuner: Tuner) -> Choice:
    try:
        return choose(model.shapes, request, ruled_out=ruled_out, run=tuner.run)
    except torch.OutOfMemoryError:  # the next start tries again, and may have more room
        reason = "the card has too little free memory for the trials"
        return Choice([Result(kernel, kernel, off=reason) for kernel in request.kernels])


@torch.inference_mode()
def _attach_and_check(model: Model, request: Request, choice: Choice) -> Result | None:
    """Returns the first kernel that does not give stock's answer, on any rank.

    Trials make their own weights, so only this can show how a build stores and uses the real ones.
    """
    steps = [
        (operation, list(operation.samples(model, choice)))
        for operation in operations(model.shapes, request)
    ]
    by_stock = {
        sample: _attempt(sample, steps=(1,) * SAMPLE_TOKENS)
        for _, samples in steps
        for sample in samples
    }
    for operation, samples in steps:
        operation.attach(model, choice)
        for sample in samples:
            here = _compare(sample, stock=by_stock[sample], ours=_attempt(sample, SAMPLE_STEPS))
            if differing := next(filter(None, model.engine.from_each_rank(here)), None):
                return differing
    return None


def _attempt(sample: Sample, steps: tuple[int, ...]) -> torch.Tensor | str:
    try:
        return sample.run(steps).float()
    except Exception as failure:
        logger.debug("everytoken: %s failed", sample.layer, exc_info=True)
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
        distance = (ours - stock).norm() if ours.shape == stock.shape else torch.inf
        error = float(distance / stock.norm().clamp_min(1e-20))
        logger.debug("everytoken: on %s, %s is %.1e from stock", sample.layer, sample.kernel, error)
        if error <= sample.tolerance:
            return None
        result.off = f"on {sample.layer} it differs from stock by {error:.1e}. {TRANSPOSED_HINT}"
        result.wrong = True
    return result


@torch.inference_mode()
def _warm_up(model: Model) -> None:
    """Run each kind of step, so that no request waits for a compiler."""
    limits = model.shapes.limits
    # Triton compiles apart for sizes of 1, multiples of 16 and others, in stock kernels too.
    prompts = (5, 32, 67, model.shapes.eight_bit_tokens, limits.chunk)
    decodes = (2, *ROW_LIMITS, limits.requests)
    model.engine.run_steps(
        prompts=sorted({min(each, limits.chunk, limits.context) for each in prompts}),
        decodes=sorted({min(each, limits.requests) for each in decodes}),
    )
