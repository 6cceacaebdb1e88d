"""Where the plugin enters the lives of a worker and of the engine's core."""

import inspect
from collections.abc import Callable
from typing import Any

from everytoken_engine.compat import part
from everytoken_engine.compat.core import Core
from everytoken_engine.compat.interface import Hook
from everytoken_engine.compat.patches import Patch, Patches


def install(
    *, after_loading: Hook, warm_up: Hook, before_ready: Callable[[Core], None], int8_cache: bool
) -> None:
    """Every platform's worker inherits from the one that is patched. A failure patches nothing."""
    from vllm.v1.worker.gpu_worker import Worker

    with Patches() as patches:
        patches.around(Patch.LOAD, Worker, "load_model", after=after_loading)
        part().install(patches, warm_up=warm_up, int8_cache=int8_cache)
        _at_end_of_start(patches, before_ready)
        patches.pop_all()


def _at_end_of_start(patches: Patches, work: Callable[[Core], None]) -> None:
    """A core loads plugins inside its __init__, which is too late to wrap that itself."""
    from vllm.v1.engine import core

    start = inspect.unwrap(core.EngineCore.__init__)
    for name in ("_initialize_kv_caches", "freeze_gc_heap"):
        if name not in start.__code__.co_names:  # or kernels would serve with no proof
            raise AttributeError(f"its core does not call {name} as it starts")
    starting: list[Any] = []
    freeze = core.freeze_gc_heap

    def work_and_freeze() -> None:
        while starting:
            work(Core(starting.pop()))
        freeze()

    patches.around(Patch.PROOF, core.EngineCore, "_initialize_kv_caches", after=starting.append)
    patches.set(Patch.PROOF, core, freeze_gc_heap=work_and_freeze)
