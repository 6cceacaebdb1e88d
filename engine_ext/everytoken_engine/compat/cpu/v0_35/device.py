"""The platform. It takes the model runner that vLLM keeps for CPUs without Triton."""

from typing import TYPE_CHECKING

from vllm.platforms.interface import CpuArchEnum

from everytoken_engine.compat.cpu.device import TorchCpuPlatform

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class Platform(TorchCpuPlatform):
    worker_class = f"{__package__}.worker.Worker"
    attention_backend_class = f"{__package__}.attention.Backend"

    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        """Each architecture that vLLM knows by name gets C++ kernels or Triton's."""
        return CpuArchEnum.OTHER

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        super().apply_config_platform_defaults(vllm_config)
        vllm_config.kernel_config.enable_jit_warmup = False  # nothing here is compiled
