"""The plugin in a worker's life: it attaches once the model is loaded, and warms up before use."""

import functools
import os
from typing import Any

from everytoken_engine.compat import hooks
from everytoken_engine.log import stay_stock
from everytoken_engine.settings import Request


@functools.cache
def hook(request: Request) -> None:
    hooks.install(
        after_loading=functools.partial(_attach, request),
        warm_up=warm_up,
        int8_cache=request.int8_cache,
    )


def _attach(request: Request, worker: Any) -> None:
    try:
        from everytoken_engine import attach  # imports Triton's kernels, which only workers need
    except ImportError as failure:
        stay_stock(request, because=f"this vLLM lacks what the plugin needs ({failure})")
        return
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    worker.everytoken_warm_up = attach.start(worker, request, interpreted=interpreted)


def warm_up(worker: Any) -> None:
    if run := getattr(worker, "everytoken_warm_up", None):
        run()
