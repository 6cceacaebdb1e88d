"""The operations that we replace. None knows a version of vLLM."""

from collections.abc import Callable, Mapping

from everytoken_engine.models.shapes import Shapes
from everytoken_engine.operations.attention import Attention
from everytoken_engine.operations.draft_head import DraftHead
from everytoken_engine.operations.experts import Experts
from everytoken_engine.operations.fusions import Fusions
from everytoken_engine.operations.gdn import GdnPrefill
from everytoken_engine.operations.operation import Operation
from everytoken_engine.operations.projections import Projections
from everytoken_engine.settings import Request
from everytoken_engine.tuning.choice import Choice
from everytoken_engine.tuning.trial import Result, Trial


def operations(shapes: Shapes, request: Request) -> list[Operation]:
    """Fusions build on the first three, and decide which projections there are."""
    kinds = (Attention, GdnPrefill, Experts, Fusions, Projections, DraftHead)
    return [kind(shapes, request) for kind in kinds]


def choose(
    shapes: Shapes,
    request: Request,
    *,
    ruled_out: Mapping[str, Result],  # by kernel
    run: Callable[[Trial], Result],
) -> Choice:
    choice = Choice([ruled_out[kernel] for kernel in request.kernels if kernel in ruled_out])
    for operation in operations(shapes, request):
        for trial in operation.trials(choice):
            if trial.kernel in request.kernels and trial.kernel not in ruled_out:
                choice.add(trial, run(trial))
        operation.settle(choice)
    return choice
