"""Every change that the plugin makes to vLLM: its target, its reason, and what would end it.

vLLM's own hooks serve where they fit: the plugin entry point, and on 0.35 `register_backend`,
`customize_spec` and `eager_break_during_capture`. Those that replace a layer's class act before
its weights are loaded, which is too early to check a kernel against them.
"""

import enum
import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple


class _Entry(NamedTuple):
    target: str
    reason: str
    ends_with: str


_LATE_CHOICE = "a hook that replaces a layer after its weights are loaded"


class Patch(enum.Enum):
    # On classes and modules, in every process.
    LOAD = _Entry(
        "Worker.load_model",
        "afterwards the real layers are there to check, and nothing is compiled yet",
        "a plugin hook after loading",
    )
    WARM_UP = _Entry(
        "Worker.compile_or_warm_up_model",
        "vLLM's own warm-up misses kinds of step that our kernels compile apart",
        "a plugin hook for warming up",
    )
    OWN_WARM_UP = _Entry(
        "KernelConfig.enable_jit_warmup, warmup_kernels and its SamplingParams, from 0.35",
        "it is off under --enforce-eager, and misses a kernel that verifies drafts",
        "a warm-up that always runs, with every kind of sampling",
    )
    PROOF = _Entry(
        "EngineCore._initialize_kv_caches, and freeze_gc_heap as the core's start ends",
        "then the graphs and the scheduler exist, and no client has been let in",
        "a plugin hook before ready",
    )
    COMPILE_KEY = _Entry(
        "envs.environment_variables",
        "the compile cache's key must follow the chosen kernels",
        "a plugin hook for compile factors",
    )
    INT8_PAGES = _Entry(
        "HybridAttentionMambaModelConfig.verify_and_update_config, on 0.18.1",
        "it sizes the attention page to hold a GDN state, and must count 8-bit values",
        "customize_spec, which 0.35 has",
    )
    SHORT_PROMPTS = _Entry(
        "Scheduler.dynamic_sd_lookup from 0.35, and before that the runner's execute_model",
        "vLLM takes a hybrid model's shortest prompts for decodes, and answers them wrongly",
        "a vLLM that tells them apart",
    )
    UNDRAFTED = _Entry(
        "the runner's execute_model and Gated DeltaNet's recurrence for drafts, before 0.35",
        "a row without drafts forgets those that it accepted, and lends its gates to other rows",
        "0.35, which treats every decode as one with drafts",
    )
    PLACEHOLDERS = _Entry(
        "AsyncScheduler._update_after_schedule, before 0.35",
        "a request that missed a step has its placeholders for drafts read as tokens",
        "a scheduler that drops them",
    )
    # For the recorder of steps, which changes no decision.
    STEPS = _Entry(
        "Scheduler.__init__, then six methods of that scheduler, and its cache's allocate_slots",
        "only there is it known which requests a step ran, and what kept others out",
        "statistics for each step that name its requests",
    )
    STEPS_CALL = _Entry(
        "a new method of EngineCore",
        "the API server fetches each rank's steps with a utility call",
        "a channel from the core for plugins",
    )
    STEPS_ROUTE = _Entry(
        "FastAPI.build_middleware_stack, for the app that has an engine",
        "the proxy fetches the steps on the engine's own port, and sends a tag in a header",
        "middleware from plugins, on every version",
    )
    TAG = _Entry(
        "InputProcessor.assign_request_id",
        "every route passes there, and neither an id nor vllm_xargs gets through on all four",
        "a header that reaches the scheduler",
    )
    # Under --max-gap.
    PACING = _Entry(
        "EngineCore.add_request, Scheduler.__init__, then three methods of that scheduler",
        "its cut of a hybrid model's chunks is the one place where a request's tokens can be set",
        "a budget for each request, which a plugin can give",
    )
    SEQUENCES = _Entry(
        "EngineArgs' default for max_num_seqs, under `everytoken serve`",
        "it can exceed the blocks for a hybrid model's states, and vLLM then refuses to start",
        "a default that follows the memory",
    )
    CONTEXT = _Entry(
        "EngineCore._initialize_kv_caches, under `everytoken serve`",
        "the model's whole context may not fit the cache, and vLLM before 0.35 undercounts it",
        "--max-model-len auto as the default",
    )
    # On the loaded model's own layers, for the kernels that were chosen.
    BACKEND = _Entry(
        "Attention.attn_backend, .backend and .impl",
        "our attention, whichever backend the platform had picked",
        _LATE_CHOICE,
    )
    INT8_SPEC = _Entry(
        "Attention.get_kv_cache_spec on 0.18.1, and .attn_backend on 0.35",
        "our INT8 cache is no cache type of vLLM's",
        "plugins' own cache types",
    )
    PRODUCT = _Entry("quant_method of each projection and head", "our products", _LATE_CHOICE)
    DRAFT_HEAD = _Entry(
        "the MTP model's compute_logits",
        "greedy drafts need only the largest logit, but share the model's head",
        _LATE_CHOICE,
    )
    QUANTISED_INPUT = _Entry(
        "an 8-bit projection's quantiser on 0.18.1, and requires_unquantized_input on 0.35",
        "stock's product serves our large steps, where no norm has quantised its input",
        "our own products for large steps",
    )
    GDN_CORE = _Entry("Gated DeltaNet's _forward_core", "our prefill", _LATE_CHOICE)
    GDN_PLANS = _Entry(
        "the parts of Gated DeltaNet's metadata that plan chunks and convolutions, from 0.35",
        "our prefill reads neither, and the card waits over a millisecond for them",
        "metadata that is built when it is read",
    )
    PAGE_COPIES = _Entry(
        "the V2 runner's copy_kv_cache_blocks_inplace, on 0.36",
        "where tokens lie before heads, it copies a page head by head, for 54 ms on the 27B",
        "a copy that follows the memory's order",
    )
    FUSED_LAYER = _Entry("the class of each decoder layer", "the fusions", _LATE_CHOICE)
    SPLITTING = _Entry(
        "CompilationConfig.splitting_ops",
        "a fused layer's mixer reads the step's metadata, so piecewise graphs must leave it out",
        "operators that say so themselves",
    )
    REPLAYS = _Entry(
        "the V2 runner's execute_model and sample_tokens",
        "its launches around the model's graph take longer than a small model's step",
        "graphs that hold a whole step",
    )
    LONE_PROMPTS = _Entry(
        "ModelCudaGraphManager.run_pw_graph",
        "a prompt's graph is cut at each mixer, which ours need not be for one request",
        "whole graphs for a hybrid model's prompts",
    )
    RECORDING = _Entry(
        "AsyncOutput, create_forward_context and the sampler's use_flashinfer, for one step",
        "each works on the host, which a recording must do again or do without",
        "graphs that hold a whole step",
    )
    # Only while the worker starts.
    REHEARSAL = _Entry(
        "a layer's kv_cache, and CacheConfig.kv_cache_layout",
        "real layers are checked before the cache exists, and stock cannot read ours",
        "a way to run layers on a cache of one's own",
    )
    LOGITS = _Entry(
        "the model's compute_logits",
        "the proof compares whole rows, which would be gigabytes as requests' logprobs",
        "a hook that sees a step's logits",
    )
    GDN_BY_TOKEN = _Entry(
        "Gated DeltaNet's _forward_core, while stock reads the proof's texts",
        "stock's kernels for prompts would tune themselves for minutes",
        "kernels for prompts that need no tuning",
    )
    ONE_PROMPT = _Entry(
        "the limit on a step's requests",
        "a dummy run spreads its tokens over as many requests as it may",
        "a dummy run of one prompt",
    )


_ABSENT = object()


def _exchange(owner: Any, name: str, value: object) -> object:
    """Give the owner that attribute of its own, or none, and return what it had."""
    before = getattr(owner, name) if name == "__class__" or name in vars(owner) else _ABSENT
    if value is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)
    return before


class Patches(ExitStack):
    """Changes that `close` takes back."""

    def __init__(self) -> None:
        super().__init__()
        self._replaced: list[tuple[Any, str, object]] = []

    def set(self, patch: Patch, owner: Any, /, **attributes: Any) -> None:
        """`patch` makes each change name its entry above."""
        for name, value in attributes.items():
            self._replaced.append((owner, name, _exchange(owner, name, value)))
            self.callback(lambda: _exchange(*self._replaced.pop()))

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Take every change back for a while."""
        with ExitStack() as again:
            for owner, name, value in reversed(self._replaced):
                again.callback(_exchange, owner, name, _exchange(owner, name, value))
            yield

    def around(
        self,
        patch: Patch,
        owner: type,
        method: str,
        *,
        before: Callable[[Any], None] = lambda _: None,
        after: Callable[[Any], None] = lambda _: None,
    ) -> None:
        original = getattr(owner, method)

        @functools.wraps(original)
        def wrapper(instance: Any, *args: Any, **kwargs: Any) -> Any:
            before(instance)
            result = original(instance, *args, **kwargs)
            after(instance)
            return result

        self.set(patch, owner, **{method: wrapper})
