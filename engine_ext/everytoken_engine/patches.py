"""Every change that the kernels make to vLLM.

On classes, in every process:

- `Worker.load_model`: afterwards the real shapes and the stock backend are known, and nothing is
  compiled yet, so the kernels are chosen and attached there. Every platform's worker inherits it.
- `Worker.compile_or_warm_up_model`: vLLM's warm-up never runs a prefill's attention.
- `envs.environment_variables`: the compile cache's key must follow the chosen kernels.
- `HybridAttentionMambaModelConfig.verify_and_update_config`, for an INT8 cache: it sizes the
  attention page to hold a GDN state, and must count 8-bit values and their scales.

On the loaded model's own modules, for the kernels that were chosen:

- `Attention.attn_backend` and `.impl`: our backend, whichever the platform had picked.
- `Attention.get_kv_cache_spec`, for an INT8 cache: vLLM has no such cache type.
- `quant_method` of each projection and of the head: our products.
- `Qwen3NextGatedDeltaNet._forward_core`: our prefill.
- The class of each `Qwen3_5DecoderLayer`, and `splitting_ops`: the fusions.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from everytoken_engine.settings import Request


def _wrap(owner: Any, name: str, after: Callable[[Any], None]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        after(self)
        return result

    setattr(owner, name, wrapper)


@functools.cache
def install(request: Request) -> None:
    from vllm.model_executor.models import config
    from vllm.v1.worker.gpu_worker import Worker

    def hooks() -> Any:
        from everytoken_engine import worker  # imports Triton's kernels, which only workers need

        return worker

    _wrap(Worker, "load_model", lambda self: hooks().attach(self, request))
    _wrap(Worker, "compile_or_warm_up_model", lambda self: hooks().warm_up(self))
    if request.int8_cache:
        hybrid, spec = config.HybridAttentionMambaModelConfig, config.FullAttentionSpec
        size_pages = hybrid.verify_and_update_config

        def size_int8_pages(vllm_config: Any) -> None:
            with mock.patch.object(config, "FullAttentionSpec", _in_int8(spec)):
                size_pages(vllm_config)

        hybrid.verify_and_update_config = staticmethod(size_int8_pages)


def _in_int8(make_spec: Callable[..., Any]) -> Callable[..., Any]:
    """The spec keeps its exact type, which vLLM tests for. A wider head counts the scale."""
    from everytoken_kernels.int8_cache.reference import SCALE_BYTES

    def make(*args: Any, **kwargs: Any) -> Any:
        spec = make_spec(*args, **kwargs)
        head = spec.head_size + SCALE_BYTES
        return dataclasses.replace(spec, dtype=torch.int8, head_size=head, head_size_v=head)

    return make


def key_compile_cache(fingerprint: str) -> None:
    from vllm import envs

    envs.environment_variables["EVERYTOKEN_CHOICE"] = lambda: fingerprint


def use_int8_cache(layer: Any) -> None:
    layer.get_kv_cache_spec = _in_int8(layer.get_kv_cache_spec)


def use_attention(layer: Any) -> None:
    from everytoken_engine.attention import Attention, Backend

    layer.attn_backend, layer.backend = Backend, type(layer.backend)[Backend.get_name()]
    layer.impl = Attention(
        layer.num_heads, layer.head_size, layer.impl.scale, layer.num_kv_heads, None, None, "auto"
    )


def use_products(layer: Any, method: Any) -> None:
    layer.quant_method = method


def use_gdn_prefill(layer: Any) -> None:
    from everytoken_engine import gdn

    layer._forward_core = functools.partial(gdn.forward_core, layer)


def use_fusions(layers: list[Any], config: Any) -> None:
    from everytoken_engine import fused

    compilation = config.compilation_config
    if compilation.splitting_ops:
        compilation.splitting_ops = [*compilation.splitting_ops, *fused.SPLITTING_OPS]
    rows = max(config.scheduler_config.max_num_seqs, compilation.max_cudagraph_capture_size or 0)
    for layer in layers:
        layer.__class__, layer.is_last = fused.FusedLayer, layer is layers[-1]
        if layer.layer_type == "linear_attention":
            mixer = layer.linear_attn
            mixer.everytoken_readers = mixer.A_log.new_zeros(
                (rows, mixer.num_k_heads), dtype=torch.int32
            )
        else:
            fused.ATTENTION_MODULES[layer.self_attn.attn.layer_name] = layer.self_attn
