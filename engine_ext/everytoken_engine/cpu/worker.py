"""The worker: vLLM's CPU worker, without its demand for tcmalloc and Intel's OpenMP."""

import os
import tempfile

import torch
from vllm import envs
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.cpu_model_runner import CPUModelRunner
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

_LEAST_CACHE_BYTES = 1 << 30


class TorchCpuWorker(CPUWorker):
    def init_device(self) -> None:
        config = self.vllm_config
        # A group of one can meet in a file. PyTorch's TCP store would listen on every interface.
        with tempfile.TemporaryDirectory(prefix="everytoken-") as folder:
            init_worker_distributed_environment(
                config, self.rank, f"file://{folder}/store", self.local_rank, backend="gloo"
            )
        set_random_seed(config.model_config.seed)
        self.model_runner = CPUModelRunner(config, torch.device("cpu"))

    def determine_available_memory(self) -> int:
        """Room for one request of full length, where vLLM would take half of the machine."""
        if envs.VLLM_CPU_KVCACHE_SPACE:
            return int(super().determine_available_memory())
        one_request = sum(
            spec.max_memory_usage_bytes(self.vllm_config) + spec.page_size_bytes  # a null block
            for spec in self.get_kv_cache_spec().values()
        )
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return max(_LEAST_CACHE_BYTES, min(int(one_request), memory // 4))
