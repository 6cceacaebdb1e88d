"""The platform: vLLM's own CPU platform, less everything that needs its C++ kernels."""

from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms.cpu import CpuPlatform

if TYPE_CHECKING:  # vllm.config is what imports this module
    from vllm.config import VllmConfig


class TorchCpuPlatform(CpuPlatform):
    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        # This decides `--dtype auto` alone. Most CPUs emulate 16-bit products, many times slower.
        return [torch.float32]

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's kernels are CUDA's, and do not load without its driver."""

    @classmethod
    def get_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        super().get_attn_backend_cls(*args, **kwargs)  # refuses latent and sparse attention
        return "everytoken_engine.cpu.attention.TorchAttentionBackend"

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode

        compilation = vllm_config.compilation_config
        compilation.mode = CompilationMode.NONE
        compilation.custom_ops = ["none"]  # each operation's PyTorch form

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        parallel = vllm_config.parallel_config
        if parallel.world_size > 1:
            raise ValueError("The CPU engine runs one worker: drop tensor and pipeline parallelism")
        if vllm_config.model_config is not None and vllm_config.model_config.is_hybrid:
            raise ValueError(
                "The CPU engine cannot run hybrid models such as Qwen3.5: "
                "vLLM has only GPU kernels for their recurrent layers"
            )
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "everytoken_engine.cpu.worker.TorchCpuWorker"
        super().check_and_update_config(vllm_config)
        parallel.distributed_executor_backend = "uni"
