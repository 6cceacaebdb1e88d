"""Kernels that are attached to a model, from then until they serve."""

import math
from dataclasses import dataclass

import torch

from everytoken_engine.compat.lone_prompts import MOST_TOKENS, LonePrompts
from everytoken_engine.compat.replays import PATIENCE, Replays
from everytoken_engine.log import logger, summary
from everytoken_engine.models.loaded import Model
from everytoken_engine.operations import experts, gdn, projections
from everytoken_engine.proof.verdict import EIGHT_BITS, EXACT
from everytoken_engine.proof.witness import Witness
from everytoken_engine.settings import REPLAYS, Request
from everytoken_engine.tuning.choice import Choice
from everytoken_engine.tuning.store import Tuner
from everytoken_kernels.linear.kernel import ROW_LIMITS

MOVED = (AttributeError, ImportError, KeyError, TypeError)  # in a build that we have not seen


@dataclass(frozen=True, kw_only=True)
class Attached:
    model: Model
    request: Request
    choice: Choice
    tuner: Tuner | None  # the first rank's
    replays: Replays | None
    lone_prompts: LonePrompts | None

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Run each kind of step, so that no request waits for a compiler."""
        shapes, limits = self.model.shapes, self.model.shapes.limits
        # Triton compiles apart for sizes of 1, multiples of 16 and others, in stock kernels too.
        # From 0.36, stock's last norm also does so above 128 and 384.
        prompts = (5, 32, 67, 144, 203, 403, shapes.eight_bit_tokens, limits.chunk)
        decodes = (2, *ROW_LIMITS, limits.requests)
        try:
            experts.warm_up_stock(self.model, self.choice)
            if not torch.version.hip:  # where a library may tune itself for each size
                projections.warm_up_library(self.model)
            self.model.engine.run_steps(
                prompts=sorted({min(each, limits.chunk, limits.context) for each in prompts}),
                decodes=sorted({min(each, limits.requests) for each in decodes}),
            )
        except MOVED as failure:
            logger.warning(
                "everytoken: this build could not be warmed up (%s), so its first requests may "
                "wait for kernels to compile",
                summary(failure),
                exc_info=True,
            )

    def witness(self) -> Witness:
        engine = self.model.engine
        allowance = EIGHT_BITS if self.request.gives_up_precision else EXACT
        if engine.has_dummy_weights:  # in FP8, rounding alone gives them unrelated logits
            allowance = allowance._replace(ceiling=math.inf)
        if self.lone_prompts:
            self.lone_prompts.begin_learning()
        return Witness(
            engine,
            allowance=allowance,
            gdn_by_token=self.choice.uses(gdn.KERNEL) and engine.device != "cpu",
            repeats=3 * PATIENCE if self.replays else 0,
            whole_up_to=MOST_TOKENS if self.lone_prompts else 0,
        )

    def conclude(self, failure: str | None) -> None:
        """Say what serves, or else leave word of the proof's failure for `doctor`."""
        if not self.tuner:
            return
        if failure:
            for result in self.choice.results:
                if not result.off:
                    result.off, result.wrong = failure, True
            self.tuner.save(self.choice)
            return
        if self.lone_prompts:
            self.lone_prompts.end_learning()
        if self.replays and not self.replays.played:
            self.replays.stop()
            self.choice.switch_off(REPLAYS, "no step of the proof was replayed")
            self.tuner.save(self.choice)
            logger.info("everytoken: %s: %s", REPLAYS, self.choice.describe(REPLAYS))
        if self.request.int8_cache:
            logger.info("everytoken: the KV cache is INT8")
        used = [kernel for kernel in self.request.kernels if self.choice.uses(kernel)]
        for kernel in used:
            logger.info("everytoken: %s: %s", kernel, self.choice.describe(kernel))
        logger.info("everytoken: kernels in use: %s", ", ".join(used))
