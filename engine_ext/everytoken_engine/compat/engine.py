"""One vLLM worker with its model loaded, as the rest of the plugin sees it on any version."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from vllm import envs
from vllm.distributed import get_tp_group
from vllm.utils.torch_utils import set_random_seed

from everytoken_engine.compat import backend, layers, opaque, part, replays, version
from everytoken_engine.compat.lone_prompts import LonePrompts
from everytoken_engine.compat.patches import Patch, Patches
from everytoken_engine.compat.rehearsal import LEAST_PAGE, rehearsal
from everytoken_engine.compat.steps import Limits
from everytoken_engine.compat.whole_model import WholeModel

T = TypeVar("T")
_MOST_DRAFTS = 7
# These have the model verify one run of drafts, each drawn after the one before.
_SERIAL_DRAFTERS = ("mtp", "eagle", "eagle3", "draft_model", "ngram", "ngram_gpu", "suffix")


class Engine:
    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._config = config = worker.vllm_config
        self._ranks = get_tp_group()
        self.patches = Patches()  # closing it leaves the model stock
        self.device: str = config.device_config.device_type
        self.model_name: str = config.model_config.model
        drafting = config.speculative_config
        self.limits = Limits(
            dtype=str(config.model_config.dtype).removeprefix("torch."),
            context=config.model_config.max_model_len,
            chunk=config.scheduler_config.max_num_batched_tokens,
            requests=config.scheduler_config.max_num_seqs,
            graph_tokens=config.compilation_config.max_cudagraph_capture_size or 0,
            drafts=drafting.num_speculative_tokens if drafting else 0,
            prefix_caching=config.cache_config.enable_prefix_caching,
        )

    # What is loaded

    def models(self) -> list[Any]:
        """The language model, then its own draft layers. Any other drafter stays stock."""
        model, drafting = self._worker.get_model(), self._config.speculative_config
        found = [layers.language_model(model)]
        if drafting and drafting.method == "mtp" and (draft := part().draft_model(self._worker)):
            found.append(draft)
        return found

    @property
    def model_type(self) -> str:
        return str(self._config.model_config.hf_text_config.model_type)

    @property
    def has_dummy_weights(self) -> bool:
        return bool(self._config.load_config.load_format == "dummy")

    @property
    def vocabulary(self) -> int:
        return int(self._config.model_config.get_vocab_size())

    @property
    def context(self) -> int:
        """As it is now. vLLM can shorten it to fit the cache."""
        return int(self._config.model_config.max_model_len)

    @property
    def block_size(self) -> int:
        return int(self._config.cache_config.block_size)

    def graph_sizes(self) -> tuple[list[int], list[int]]:
        """Of the captured graphs: in tokens, and in requests where a version counts so."""
        compilation = self._config.compilation_config
        tokens = getattr(compilation, "prefill_cudagraph_capture_token_sizes", None)
        requests = getattr(compilation, "decode_cudagraph_capture_request_sizes", None)
        return tokens or compilation.cudagraph_capture_sizes or [], requests or []

    def whole_model(self) -> WholeModel:
        return WholeModel(self._worker, ours=self.patches)

    @property
    def stock_gdn(self) -> str:
        return str(self._config.additional_config.get("gdn_prefill_backend", "auto"))

    @property
    def returns_routed_experts(self) -> bool:
        """Whether answers name the experts, which vLLM learns from its own router."""
        configs = vars(self._config).values()
        return any(getattr(each, "enable_return_routed_experts", False) for each in configs)

    def features(self) -> dict[str, object]:
        """Ways of running vLLM under which nothing of ours is used, and whether each is on."""
        config = self._config
        parallel, offload = config.parallel_config, config.offload_config
        drafting, executor = config.speculative_config, parallel.distributed_executor_backend
        return {
            f"speculation with more than {_MOST_DRAFTS} drafts": self.limits.drafts > _MOST_DRAFTS,
            f"speculation by {drafting and drafting.method}": drafting
            and drafting.method not in _SERIAL_DRAFTERS,
            "parallel drafting": drafting and drafting.parallel_drafting,
            "LoRA": config.lora_config,
            "a KV connector": config.kv_transfer_config,
            "context parallelism": parallel.decode_context_parallel_size > 1
            or parallel.prefill_context_parallel_size > 1,
            "micro-batching": parallel.use_ubatching,
            "offloading weights": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
            **part().unsupported(config),
            # The proof could not run under the rest.
            "a model that generates no text": config.model_config.runner_type != "generate",
            "pipeline parallelism": parallel.pipeline_parallel_size > 1,
            "data parallelism over experts": parallel.data_parallel_size > 1
            and config.model_config.is_moe,
            "an engine on several hosts": parallel.nnodes > 1,
            f"the executor {executor}": executor not in ("uni", "mp"),
            "batch-sharded sampling": getattr(parallel, "enable_batch_sharded_sampling", False),
            **layers.rehearsal_features(self.models()[0]),
        }

    def draft_features(self) -> dict[str, object]:
        """Under these, more than the largest of a draft's logits would have to be exact."""
        if not version().startswith("0.36."):  # 0.18.1 would not count the copy's memory
            return {f"vLLM {version()}": True}
        drafting, draft = self._config.speculative_config, self.models()[1]
        tokens = layers.features(draft.lm_head)[0] * self._ranks.world_size
        return {
            "sampling the drafts": drafting.draft_sample_method != "greedy",
            "use_local_argmax_reduction": drafting.use_local_argmax_reduction,
            "a head with padding": tokens != draft.logits_processor.org_vocab_size,
            "a head in another type": draft.logits_processor.head_dtype
            not in (None, draft.lm_head.weight.dtype),
        }

    def attention_features(self, attention: list[Any]) -> dict[str, object]:
        return layers.attention_features(attention, self._config)

    def page(self, *, token_bytes: int) -> int:
        recurrent = layers.recurrent_layers(self.models()[0])
        return part().page(
            self._config, token_bytes=token_bytes, recurrent=recurrent[0] if recurrent else None
        )

    # Tensor parallelism

    @property
    def is_only_rank(self) -> bool:
        return bool(self._ranks.world_size == 1)

    @property
    def is_first_rank(self) -> bool:
        return bool(self._ranks.is_first_rank)

    def from_first_rank(self, value: T | None) -> T:
        shared: T = self._ranks.broadcast_object(value)
        return shared

    def from_each_rank(self, value: T) -> list[T]:
        values = [value] * self._ranks.world_size
        if len(values) > 1:
            torch.distributed.all_gather_object(values, value, group=self._ranks.cpu_group)
        return values

    def sum_over_ranks(self, x: torch.Tensor) -> torch.Tensor:
        total: torch.Tensor = self._ranks.all_reduce(x)
        return total

    # Attaching

    def use_int8_cache(self, layer: Any) -> None:
        part().use_int8_cache(self.patches, layer)

    def use_attention(self, layer: Any, kernels: backend.Kernels) -> None:
        impl = backend.Attention(
            num_heads=layer.num_heads,
            head_size=layer.head_size,
            scale=layer.impl.scale,
            num_kv_heads=layer.num_kv_heads,
            alibi_slopes=None,
            sliding_window=None,
            kv_cache_dtype="auto",
        )
        impl.kernels, impl.stock_backend = kernels, layer.attn_backend.get_name()
        name = type(layer.backend)[backend.Backend.get_name()]
        self.patches.set(
            Patch.BACKEND, layer, attn_backend=backend.Backend, backend=name, impl=impl
        )

    def use_product(self, layer: Any, product: Callable[..., Sequence[torch.Tensor]]) -> None:
        """The layer's method keeps its class, so vLLM can still load new weights through it."""
        method = copy.copy(layer.quant_method)
        method.apply = _Apply(opaque.RowsCall(product, widths=[layers.features(layer)[0]]))
        self.patches.set(Patch.PRODUCT, layer, quant_method=method)
        self.call_outside_compile(layer)

    def use_draft_head(self, product: Callable[..., Sequence[torch.Tensor]]) -> None:
        """For the drafts alone, though they share their head with the model."""
        draft = self.models()[1]
        head = copy.copy(draft.lm_head)
        self.use_product(head, product)

        def compute_logits(states: torch.Tensor, spec_step_idx: int = 0) -> Any:
            return draft.logits_processor(head, states)

        self.patches.set(Patch.DRAFT_HEAD, draft, compute_logits=compute_logits)

    def call_outside_compile(self, layer: Any) -> None:
        """Prepare a projection's own method for being called by ours, with 16-bit inputs."""
        if not layers.is_unquantised(layer):
            part().quantise_inputs_alone(self.patches, layer)

    def use_gdn_core(self, layer: Any, core: Callable[..., None]) -> None:
        self.patches.set(Patch.GDN_CORE, layer, _forward_core=core)

    def copy_pages_whole(self) -> None:
        part().copy_pages_whole(self.patches)

    def skip_stock_gdn_plans(self) -> None:
        part().skip_stock_gdn_plans(self.patches)

    def use_layer_class(self, layer: Any, kind: type, **attributes: Any) -> None:
        self.patches.set(Patch.FUSED_LAYER, layer, __class__=kind, **attributes)
        compilation = self._config.compilation_config
        if compilation.splitting_ops and opaque.STEP_OPERATOR not in compilation.splitting_ops:
            splitting = [*compilation.splitting_ops, opaque.STEP_OPERATOR]
            self.patches.set(Patch.SPLITTING, compilation, splitting_ops=splitting)

    def replay_features(self) -> dict[str, object]:
        return replays.features(self._worker)

    def use_replays(self, on_failure: replays.OnFailure) -> replays.Replays:
        return replays.Replays(self._worker, self.patches, on_failure)

    def use_lone_prompts(self, on_failure: replays.OnFailure, *, checkpoints: bool) -> LonePrompts:
        return LonePrompts(self.patches, on_failure, has_checkpoints=checkpoints)

    def key_compile_cache(self, fingerprint: str) -> None:
        variables = envs.environment_variables | {"EVERYTOKEN_CHOICE": lambda: fingerprint}
        self.patches.set(Patch.COMPILE_KEY, envs, environment_variables=variables)

    # Starting

    def rehearse(
        self,
        module: layers.Layer,
        run: Callable[[slice], torch.Tensor],
        *,
        steps: Sequence[int],
        page: int,
    ) -> torch.Tensor:
        """Feed one request to the mixer in `module`, so many tokens a step. `run` makes each call.

        `page` is for our attention. Every stock backend takes the least.
        """
        attention = layers.attention_layers(module)
        ours = any(isinstance(each.impl, backend.Attention) for each in attention)
        page, outputs = page if ours else LEAST_PAGE, []
        with rehearsal(module, lengths=[sum(steps)], page=page, config=self._config) as stage:
            for ends in itertools.pairwise(itertools.accumulate(steps, initial=0)):
                with stage.step([slice(*ends)]):
                    outputs.append(run(slice(*ends)))
        return torch.cat(outputs)

    def run_layer(self, layer: Any, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """The residual stream after one decoder layer."""
        hidden, residual = layer(positions=positions, hidden_states=x.clone(), residual=None)
        if residual is None:
            return hidden  # type: ignore[no-any-return]
        if getattr(layer, "mlp_output_is_partial", False):  # the next norm would sum the ranks
            hidden = self.sum_over_ranks(hidden)
        return hidden + residual  # type: ignore[no-any-return]

    def draft_logits(self, states: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.models()[1].compute_logits(states)
        return logits

    def run_steps(self, *, prompts: list[int], decodes: list[int]) -> None:
        part().run_steps(self._worker, prompts=prompts, decodes=decodes)
        self.reseed()

    def reseed(self) -> None:
        set_random_seed(self._config.model_config.seed)


class _Apply:
    def __init__(self, product: opaque.RowsCall) -> None:
        self._product = product

    def __call__(
        self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        out = self._product(x.reshape(-1, x.shape[-1]))[0]
        out = out.view(*x.shape[:-1], out.shape[1])
        return out if bias is None else out + bias
