"""What each version of vLLM must supply. Layers, workers and configs are vLLM's own."""

import abc
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from everytoken_engine.compat.patches import Patches
from everytoken_kernels.gdn.reference import State

Hook = Callable[[Any], None]  # takes the worker


class Part(abc.ABC):
    backend_name: str  # under which our attention backend goes
    cache_order: str | None  # the KV cache's usual order in memory, as the kernels' cases name it
    gdn_classes: tuple[str, ...]  # the names of Qwen's Gated DeltaNet layers

    # The worker's life

    @abc.abstractmethod
    def install(self, patches: Patches, *, warm_up: Hook, int8_cache: bool) -> None:
        """Patch vLLM's classes. This runs in every process."""

    @abc.abstractmethod
    def unsupported(self, config: Any) -> dict[str, object]:
        """This version's features that rule out every kernel, and whether each is on."""

    @abc.abstractmethod
    def draft_model(self, worker: Any) -> torch.nn.Module | None: ...

    @abc.abstractmethod
    def outside_graphs(self, function: Callable[..., None]) -> Callable[..., None]:
        """Make a graph that is captured without torch.compile break around the function."""

    @abc.abstractmethod
    def run_steps(self, worker: Any, *, prompts: list[int], decodes: list[int]) -> None:
        """Run prompts of these lengths, alone and in a mixed step, then so many decodes at once."""

    @abc.abstractmethod
    def quantise_inputs_alone(self, patches: Patches, layer: Any) -> None:
        """Have a quantised projection round its own input, and not count on a fusion for that."""

    # The KV cache

    @abc.abstractmethod
    def cache_view(self, cache: torch.Tensor, backend: str) -> torch.Tensor:
        """As (blocks, 2, page, kv_heads, head), which the kernels take."""

    @abc.abstractmethod
    def page(self, config: Any, *, token_bytes: int, recurrent: Any | None) -> int:
        """The tokens that a page will hold, once it has grown to that layer's state."""

    @abc.abstractmethod
    def use_int8_cache(self, patches: Patches, layer: Any) -> None: ...

    # Gated DeltaNet

    @abc.abstractmethod
    def gdn_unsupported(self, layer: Any) -> dict[str, object]: ...

    @abc.abstractmethod
    def gdn_state(self, layer: Any) -> State: ...

    @abc.abstractmethod
    def exports_checkpoints(self, layer: Any) -> bool:
        """Whether a prefill must also leave its state at a page's edge, for the prefix cache."""

    @abc.abstractmethod
    def gdn_checkpoints(self, metadata: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Each row's offset and slot, if this step has any."""

    def copy_pages_whole(self, patches: Patches) -> None:  # noqa: B027
        """Where a cache hit can end inside a page, which is then copied."""

    def skip_stock_gdn_plans(self, patches: Patches) -> None:  # noqa: B027
        """Leave out of each step's metadata what only stock's kernels for prompts read."""

    @abc.abstractmethod
    def gdn_peer(self, step: Any, *, state: State, backend: str, head: int) -> tuple[Any, Any]:
        """For timing stock: a layer without weights, and the gated norm. It completes `step`."""

    # Rehearsals, before there is a cache

    @abc.abstractmethod
    def layer_spec(self, layer: Any, config: Any) -> Any: ...

    @abc.abstractmethod
    def empty_cache(self, layer: Any, spec: Any, *, blocks: int, device: str) -> torch.Tensor:
        """Zeros, laid out as the layer's attention backend expects them."""

    @abc.abstractmethod
    def lend_cache(self, patches: Patches, layer: Any, cache: Any) -> None: ...

    @abc.abstractmethod
    def rehearsing(self, config: Any) -> AbstractContextManager[object]:
        """Settles for a while what builders expect to be settled."""

    @abc.abstractmethod
    def lengths_on_host(self, lengths: torch.Tensor, new: torch.Tensor) -> dict[str, torch.Tensor]:
        """This version's own fields of CommonAttentionMetadata."""
