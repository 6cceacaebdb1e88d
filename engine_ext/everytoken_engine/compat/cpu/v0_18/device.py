"""The platform."""

from typing import Any

from everytoken_engine.compat.cpu.device import TorchCpuPlatform


class Platform(TorchCpuPlatform):
    worker_class = f"{__package__}.worker.Worker"
    attention_backend_class = f"{__package__}.attention.Backend"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        """vLLM's would replace the block size that a hybrid model has fitted to its state."""
        cache, model = vllm_config.cache_config, vllm_config.model_config
        fitted = cache.block_size
        super().check_and_update_config(vllm_config)
        if model and model.is_hybrid:
            cache.block_size = fitted
