"""The vLLM plugin. Its interface is the variables in `settings`; its modules are private."""

import contextlib
import functools
import os

from everytoken_engine.log import logger, stay_stock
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
        _fit_defaults()
    if is_served or max_gap_s or request:
        _mend_short_prompts()
    if max_gap_s:
        _pace(max_gap_s)
    if key := read_steps_key(os.environ):
        from everytoken_engine import recording

        recording.start(key, versions_to_try=read_versions_to_try(os.environ))
    if not request:
        return
    from everytoken_engine import compat

    obstacle = compat.version_obstacle(allowed=read_versions_to_try(os.environ))
    if not obstacle:
        try:
            _hook(request)
        except (ImportError, AttributeError) as failure:
            obstacle = f"this vLLM lacks what the plugin needs ({failure})"
    if obstacle:
        stay_stock(request, because=obstacle)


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
    """Stock cannot stand in for a limit, so an engine that cannot pace does not start."""
    from everytoken_engine import compat

    obstacle = compat.version_obstacle(allowed=read_versions_to_try(os.environ))
    if not obstacle:
        try:
            from everytoken_engine.compat import pacing

            return pacing.install(max_gap_s, logger)
        except (ImportError, AttributeError) as failure:
            obstacle = f"this vLLM lacks what the plugin needs ({failure})"
    raise ValueError(f"--max-gap (EVERYTOKEN_MAX_GAP) cannot be served: {obstacle}")


def _fit_defaults() -> None:
    """Where this cannot be done, vLLM refuses what does not fit, and `serve` starts it again."""
    from everytoken_engine import compat

    if not compat.version_obstacle(allowed=()):
        with contextlib.suppress(ImportError, AttributeError):
            from everytoken_engine.compat import defaults

            defaults.install(logger)


def _mend_short_prompts() -> None:
    """A vLLM that we do not know is left as it is."""
    from everytoken_engine import compat

    if not compat.version_obstacle(allowed=read_versions_to_try(os.environ)):
        with contextlib.suppress(ImportError, AttributeError):
            from everytoken_engine.compat import short_prompts

            short_prompts.install()
