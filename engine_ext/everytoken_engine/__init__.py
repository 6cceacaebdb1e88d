"""The vLLM plugin. Its interface is the variables in `settings`; its modules are private."""

import functools
import os
from collections.abc import Callable

from everytoken_engine.log import logger, stay_stock, summary
from everytoken_engine.loopback import confine_store
from everytoken_engine.settings import (
    Request,
    read_max_gap_s,
    read_request,
    read_steps_key,
    read_versions_to_try,
)


def register() -> None:
    """vLLM's general plugin entry point. It runs in every process, so it touches no card."""
    if os.environ.get("_EVERYTOKEN_LOOPBACK") == "1":  # private: `everytoken serve` sets it
        confine_store()
    is_served = os.environ.get("_EVERYTOKEN_FIT") == "1"  # and this
    max_gap_s, request = read_max_gap_s(os.environ), read_request(os.environ)
    if is_served:
        _enter(_fit_defaults)  # else vLLM refuses what does not fit, and `serve` starts it again
    if (is_served or max_gap_s or request) and (obstacle := _enter(_mend_states)):
        logger.warning("everytoken: stock's faults with hybrid models stay, because %s", obstacle)
    # Stock cannot stand in for a limit, so an engine that cannot pace does not start.
    if max_gap_s and (obstacle := _enter(functools.partial(_pace, max_gap_s))):
        raise ValueError(f"--max-gap (EVERYTOKEN_MAX_GAP) cannot be served: {obstacle}")
    key = read_steps_key(os.environ)
    if key and (obstacle := _enter(functools.partial(_record, key))):
        _say_unrecorded(obstacle)
    if request and (obstacle := _enter(functools.partial(_hook, request))):
        stay_stock(request, because=obstacle)


def _enter(install: Callable[[], None]) -> str | None:
    """Change this vLLM, or say what is in the way."""
    from everytoken_engine import compat

    if obstacle := compat.version_obstacle(allowed=read_versions_to_try(os.environ)):
        return obstacle
    try:
        install()
    except (ImportError, AttributeError) as failure:
        return f"this vLLM lacks what the plugin needs ({failure})"
    return None


@functools.cache
def _hook(request: Request) -> None:
    from everytoken_engine import proving, restart, worker
    from everytoken_engine.compat import hooks

    hooks.install(
        after_loading=functools.partial(worker.attach, request),
        warm_up=worker.warm_up,
        before_ready=functools.partial(proving.prove, request),
        int8_cache=request.int8_cache,
    )
    restart.listen()


def _pace(max_gap_s: float) -> None:
    from everytoken_engine.compat import pacing

    pacing.install(max_gap_s, logger)


def _fit_defaults() -> None:
    from everytoken_engine.compat import defaults

    defaults.install(logger)


def _mend_states() -> None:
    from everytoken_engine.compat import short_prompts, undrafted

    short_prompts.install()
    undrafted.install()


def _record(key: str) -> None:
    from everytoken_engine.compat import scheduler

    scheduler.install(key, _on_recorder_fault)


def _on_recorder_fault(fault: Exception) -> None:
    _say_unrecorded(f"the recorder failed ({summary(fault)})")


def _say_unrecorded(reason: str) -> None:
    logger.warning("everytoken: the engine's steps are not recorded, because %s", reason)
