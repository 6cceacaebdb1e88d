"""Part of `replays`: a short prompt that has the step to itself runs as one whole graph.

vLLM's graph for a prompt is cut at every mixer, and the host launches the pieces little faster than
the card runs them. Beside other requests that is hidden, since steps overlap. Alone, it is not.

Our mixers read a row's start and length on the card. So with one row, a graph of each size serves
any prompt that fits, at any depth. All are captured during the proof, which then checks them.
"""

import contextlib
import copy
import gc
from typing import Any, NamedTuple

import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context, override_forward_context

from everytoken_engine.compat import backend, part
from everytoken_engine.compat.patches import Patch, Patches
from everytoken_engine.compat.replays import OnFailure

MOST_TOKENS = 512  # with more, the card is the slower
_DEPTH = 8192  # for which attention's keys are split. A shallow row leaves the splits idle


class _Graph(NamedTuple):
    whole: Any  # vLLM's wrapper of the model
    reads: list[torch.Tensor | None]  # what `_describing` gave for the step that was captured


def _distinct(metadata: dict[str, Any]) -> list[Any]:
    """The layers of a group share theirs."""
    return [*{id(each): each for each in metadata.values()}.values()]


def _describing(metadata: dict[str, Any]) -> list[torch.Tensor | None] | None:
    """What vLLM may put elsewhere in each step. None unless that is one prompt, and no more."""
    found = []
    for step in _distinct(metadata):
        if isinstance(step, backend.Metadata):
            if len(step.ours.batch.lengths) > 1 or not step.ours.has_prefills:
                return None
        elif step.num_prefills == 1:
            slots, starts = step.non_spec_state_indices_tensor, step.non_spec_query_start_loc
            found += [slots, starts, step.has_initial_state]
            found += part().gdn_checkpoints(step) or (None, None)
        else:
            return None
    return found


def _refresh(read: torch.Tensor | None, given: torch.Tensor | None) -> None:
    if read is None:
        assert given is None, "a checkpoint that no graph has a place for"
    elif given is None:
        read.zero_()
    elif read.data_ptr() != given.data_ptr():
        read.copy_(given)


def _for_any_prompt(step: Any, *, has_checkpoints: bool) -> Any:
    """As it is captured: deep in a context, and with a place to say where its state is saved."""
    from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointMetadata

    step = copy.copy(step)
    if isinstance(step, backend.Metadata):
        step.ours = step.ours._replace(batch=step.ours.batch._replace(longest=_DEPTH))
    elif has_checkpoints:
        zeros = step.has_initial_state.new_zeros((2, 1), dtype=torch.int32)
        step.checkpoint = MambaPrefillCheckpointMetadata(*zeros)
    return step


def _capture(manager: Any, model: Any, inputs: dict[str, Any], metadata: dict[str, Any]) -> Any:
    """Nothing runs on the card."""
    from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphWrapper

    context = copy.copy(get_forward_context())
    context.attn_metadata = metadata
    context.cudagraph_runtime_mode = CUDAGraphMode.FULL  # which it does not cut
    whole = BreakableCUDAGraphWrapper(model, manager.vllm_config)
    with contextlib.ExitStack() as stack:
        if gc.isenabled():  # or else it collects first, which takes longer than the capture
            gc.disable()
            stack.callback(gc.enable)
        stack.enter_context(override_forward_context(context))
        stack.enter_context(torch.cuda.stream(manager.capture_stream))
        whole(**inputs)
    return whole


class LonePrompts:
    played = 0

    def __init__(self, patches: Patches, on_failure: OnFailure, *, has_checkpoints: bool) -> None:
        from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager

        self._on_failure, self._in_pieces = on_failure, ModelCudaGraphManager.run_pw_graph
        self._has_checkpoints, self._is_learning = has_checkpoints, False
        self._graphs: dict[int, _Graph] = {}  # by their tokens, padding included
        self._untried: set[int] = set()
        patches.set(
            Patch.LONE_PROMPTS, ModelCudaGraphManager, run_pw_graph=lambda *args: self._run(*args)
        )

    def begin_learning(self) -> None:
        self._is_learning = True

    def end_learning(self) -> None:
        """A graph that has not been played has not been proved."""
        self._is_learning = False
        self._graphs = {size: self._graphs[size] for size in self._graphs.keys() - self._untried}

    def _learn(self, manager: Any, model: Any, inputs: dict[str, Any]) -> _Graph:
        given = get_forward_context().attn_metadata
        own = {
            id(each): _for_any_prompt(each, has_checkpoints=self._has_checkpoints)
            for each in _distinct(given)
        }
        metadata = {name: own[id(each)] for name, each in given.items()}
        return _Graph(_capture(manager, model, inputs, metadata), _describing(metadata) or [])

    def _run(self, manager: Any, model: Any, inputs: dict[str, Any]) -> Any:
        context = get_forward_context()
        size = context.batch_descriptor.num_tokens
        graph = self._graphs.get(size)
        is_wanted = self._is_learning and manager.use_breakable_cg and size <= MOST_TOKENS
        now = _describing(context.attn_metadata or {}) if graph or is_wanted else None
        if now and graph and graph.whole.entries:  # vLLM may have dropped all its graphs
            for read, given in dict(zip(graph.reads, now, strict=True)).items():
                _refresh(read, given)
            self._untried.discard(size)
            self.played += 1
            return graph.whole(**inputs)
        if now and is_wanted:
            try:
                self._graphs[size] = self._learn(manager, model, inputs)
                self._untried.add(size)
            except Exception as failure:
                self._on_failure("lone prompts", failure)
                self._is_learning = False
        return self._in_pieces(manager, model, inputs)
