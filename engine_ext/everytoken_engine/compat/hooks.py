"""Where the plugin enters a worker's life."""

from everytoken_engine.compat import part
from everytoken_engine.compat.interface import Hook
from everytoken_engine.compat.patches import Patch, Patches


def install(*, after_loading: Hook, warm_up: Hook, int8_cache: bool) -> None:
    """Every platform's worker inherits from the one that is patched. A failure patches nothing."""
    from vllm.v1.worker.gpu_worker import Worker

    with Patches() as patches:
        patches.around(Patch.LOAD, Worker, "load_model", after=after_loading)
        part().install(patches, warm_up=warm_up, int8_cache=int8_cache)
        patches.pop_all()
