"""The platform: vLLM's own CPU platform, less everything that needs its C++ kernels."""

from typing import TYPE_CHECKING, Any, ClassVar

import torch
from vllm.platforms.cpu import CpuPlatform

if TYPE_CHECKING:  # vllm.config is what imports this module
    from vllm.config import VllmConfig


class TorchCpuPlatform(CpuPlatform):
    worker_class: ClassVar[str]
    attention_backend_class: ClassVar[str]

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        # This decides `--dtype auto` alone. Most CPUs emulate 16-bit products, many times slower.
        return [torch.float32]

    @staticmethod
    def current_device() -> str:
        return "cpu"

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's kernels are CUDA's, and do not load without its driver."""

    @classmethod
    def get_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        super().get_attn_backend_cls(*args, **kwargs)  # refuses sparse attention
        return cls.attention_backend_class

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode

        compilation = vllm_config.compilation_config
        compilation.mode = CompilationMode.NONE
        compilation.custom_ops = ["none"]  # each operation's PyTorch form

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        if reason := _obstacle(vllm_config):
            raise ValueError(f"The CPU engine {reason}")
        parallel = vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            if vllm_config.speculative_config is not None:
                raise ValueError("The CPU engine cannot verify drafts: drop --speculative-config")
            parallel.worker_cls = cls.worker_class
        super().check_and_update_config(vllm_config)
        parallel.distributed_executor_backend = "uni"


def _obstacle(config: "VllmConfig") -> str | None:
    model = config.model_config
    if config.parallel_config.world_size > 1:
        return "runs one worker: drop tensor and pipeline parallelism"
    if config.cache_config.cache_dtype not in ("auto", "float16", "bfloat16"):
        return f"has no --kv-cache-dtype {config.cache_config.cache_dtype}"
    if model is None:
        return None
    if model.use_mla:
        return "cannot run a model with latent attention"
    is_qwen = model.hf_text_config.model_type.startswith(("qwen3_5", "qwen3_next"))
    if (model.is_hybrid or model.is_attention_free) and not is_qwen:
        return "runs no recurrent layers but Qwen's Gated DeltaNet"
    return None
