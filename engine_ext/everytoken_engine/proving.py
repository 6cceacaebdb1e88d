"""The plugin in the life of the engine's core: no kernel serves until the whole model is proved."""

import contextlib
import time

from everytoken_engine import restart, worker
from everytoken_engine.compat.core import Core
from everytoken_engine.log import logger, summary
from everytoken_engine.proof import steps
from everytoken_engine.settings import Request


def prove(request: Request, core: Core) -> None:
    began = time.monotonic()
    try:
        if (scope := core.ask_workers(worker.begin_proof)) is None:
            return
        logger.info("everytoken: proving the whole model")
        served = steps.run(core, scope)
        passed, words = core.ask_workers(worker.judge, served)
    except Exception as failure:
        logger.debug("everytoken: the proof could not be run", exc_info=True)
        passed, words = False, f"it could not be run ({summary(failure)})"
    if passed:
        logger.info(
            "everytoken: proved the whole model in %.1f s, on %d steps of up to %d requests: %s",
            time.monotonic() - began,
            len(served.steps),
            served.largest_batch,
            words,
        )
        core.ask_workers(worker.conclude, None)
        return
    reason = f"the whole model failed its proof: {words}"
    with contextlib.suppress(Exception):  # a kernel may have killed the workers
        core.ask_workers(worker.conclude, reason)
    request.refuse_lost_precision(reason)
    if restart.is_possible():
        logger.warning("everytoken: kernels in use: none, because %s. Starting stock", reason)
        restart.ask()
    raise RuntimeError(f"everytoken: {reason}. Set EVERYTOKEN_KERNELS=off to serve stock")
