"""The plugin in a worker's life: it attaches once the model is loaded, warms up, and is proved."""

import os
from typing import TYPE_CHECKING, Any

from everytoken_engine.log import stay_stock
from everytoken_engine.settings import Request

if TYPE_CHECKING:
    from everytoken_engine.attached import Attached
    from everytoken_engine.proof.steps import Scope, Served
    from everytoken_engine.proof.verdict import Verdict


def attach(request: Request, worker: Any) -> None:
    try:
        from everytoken_engine.attach import start  # imports the kernels, which only workers need
    except ImportError as failure:
        stay_stock(request, because=f"this vLLM lacks what the plugin needs ({failure})")
        return
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    worker.everytoken_attached = start(worker, request, interpreted=interpreted)


def _attached(worker: Any) -> "Attached | None":
    return getattr(worker, "everytoken_attached", None)


def warm_up(worker: Any) -> None:
    if attached := _attached(worker):
        attached.warm_up()


def begin_proof(worker: Any) -> "Scope | None":
    """None if no kernel of ours is attached."""
    if not (attached := _attached(worker)):
        return None
    worker.everytoken_witness = witness = attached.witness()
    return witness.scope()


def judge(worker: Any, served: "Served") -> "Verdict":
    verdict: Verdict = vars(worker).pop("everytoken_witness").judge(served)
    return verdict


def conclude(worker: Any, failure: str | None) -> None:
    if attached := _attached(worker):
        attached.conclude(failure)
