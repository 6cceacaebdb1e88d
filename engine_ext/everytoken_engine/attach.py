"""Chooses the kernels for a loaded model, attaches them, and checks them on its real layers."""

import gc
from typing import Any

import torch

from everytoken_engine.attached import MOVED, Attached
from everytoken_engine.check import attach_and_check
from everytoken_engine.compat.engine import Engine
from everytoken_engine.log import logger, stay_stock, summary
from everytoken_engine.models.loaded import Model
from everytoken_engine.operations import choose, operations, projections
from everytoken_engine.operations.attention import attention_obstacle
from everytoken_engine.settings import (
    ATTENTION,
    EIGHT_BIT,
    REPLAYS,
    REPLAYS_NEED,
    Request,
    first_unsupported,
)
from everytoken_engine.tuning.choice import Choice
from everytoken_engine.tuning.store import Tuner, machine
from everytoken_engine.tuning.trial import Result
from everytoken_kernels.case import DTYPES

_PROMPTS_NEED = ("prefill_attention", "gdn_prefill")


def start(worker: Any, request: Request, *, interpreted: bool) -> Attached | None:
    """None if no kernel is attached."""
    try:
        engine = Engine(worker)
        has_kernels = engine.device != "cpu" or interpreted
        dtype = engine.limits.dtype
        features = engine.features() | {f"torch.{dtype}": has_kernels and dtype not in DTYPES}
        obstacle = first_unsupported(features)
        if not obstacle:
            model = Model(engine, int8_cache=request.int8_cache)
            ruled_out = _obstacles(model, request)
    except MOVED as failure:
        logger.debug("everytoken: the model could not be read", exc_info=True)
        obstacle = f"this build's model could not be read ({summary(failure)})"
    if obstacle:
        stay_stock(request, because=obstacle)
    elif not has_kernels:
        _attach_references(model, request, ruled_out)
    else:
        return _attach_kernels(model, request, ruled_out)
    return None


def _obstacles(model: Model, request: Request) -> dict[str, Result]:
    found = {REPLAYS: _replay_obstacle(model.engine)} if REPLAYS in request.kernels else {}
    for operation in operations(model.shapes, request):
        found |= operation.obstacles(model)
    return {kernel: Result(kernel, kernel, off=why) for kernel, why in found.items() if why}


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


def _attach_kernels(
    model: Model, request: Request, ruled_out: dict[str, Result]
) -> Attached | None:
    """A kernel that differs from stock is ruled out, and we choose again."""
    engine, tuner = model.engine, None
    if engine.is_first_rank:
        tuner = Tuner(
            shapes=model.shapes, request=request, model=engine.model_name, device=engine.device
        )
    while True:
        choice = engine.from_first_rank(
            _choose(model, request, ruled_out, tuner) if tuner else None
        )
        if not (differing := attach_and_check(model, request, choice)):
            break
        engine.patches.close()
        for kernel in ATTENTION if differing.kernel in ATTENTION else [differing.kernel]:
            ruled_out[kernel] = Result(
                kernel, kernel, off=differing.off, error=differing.error, wrong=differing.wrong
            )
    if REPLAYS in request.kernels and REPLAYS not in ruled_out:
        lacking = " and ".join(name for name in REPLAYS_NEED if not choice.uses(name))
        choice.results.append(
            Result(REPLAYS, REPLAYS, off=f"it needs {lacking}" if lacking else None)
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
    used = [kernel for kernel in request.kernels if choice.uses(kernel)]
    for kernel in request.kernels:
        if kernel not in used:
            logger.info("everytoken: %s: %s", kernel, choice.describe(kernel))
    if not used:
        logger.info("everytoken: kernels in use: none")
        return None
    logger.info("everytoken: attached, and yet to be proved: %s", ", ".join(used))
    lost = [each.trial for each in choice.results if each.off]
    engine.key_compile_cache(f"{machine()['kernels']} {request} {used} {lost}")
    engine.copy_pages_whole()
    replays = engine.use_replays(_say_unrecorded) if choice.uses(REPLAYS) else None
    # Stock's kernels for prompts read lengths on the host, as does the INT8 cache's expansion.
    lone_prompts = None
    if replays and all(map(choice.uses, _PROMPTS_NEED)) and not request.int8_cache:
        lone_prompts = engine.use_lone_prompts(
            _say_unrecorded, checkpoints=model.shapes.checkpoints
        )
    return Attached(
        model=model,
        request=request,
        choice=choice,
        tuner=tuner,
        replays=replays,
        lone_prompts=lone_prompts,
    )


def _say_unrecorded(steps: str, failure: Exception) -> None:
    logger.debug("everytoken: a step could not be recorded", exc_info=True)
    logger.info("everytoken: %s are not replayed: %s", steps, summary(failure))


def _replay_obstacle(engine: Engine) -> str | None:
    try:
        return first_unsupported(engine.replay_features())
    except MOVED as failure:
        return f"this build's runner could not be read ({summary(failure)})"


def _choose(model: Model, request: Request, ruled_out: dict[str, Result], tuner: Tuner) -> Choice:
    try:
        return choose(model.shapes, request, ruled_out=ruled_out, run=tuner.run)
    except torch.OutOfMemoryError:  # the next start tries again, and may have more room
        reason = "the card has too little free memory for the trials"
        return Choice([Result(kernel, kernel, off=reason) for kernel in request.kernels])
