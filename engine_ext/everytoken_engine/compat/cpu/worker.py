"""The worker: vLLM's CPU worker, without its demand for tcmalloc and Intel's OpenMP."""

import os
import tempfile
from collections.abc import Iterable
from typing import Any

import torch
from vllm.model_executor.layers import utils as layer_utils
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

_LEAST_CACHE_BYTES = 1 << 30


class TorchCpuWorker(CPUWorker):
    def init_device(self) -> None:
        config = self.vllm_config
        _refuse_experts(config.model_config)
        self.device = torch.device("cpu")
        # A group of one can meet in a file. PyTorch's TCP store would listen on every interface.
        with tempfile.TemporaryDirectory(prefix="everytoken-") as folder:
            init_worker_distributed_environment(
                config, self.rank, f"file://{folder}/store", self.local_rank, backend="gloo"
            )
        set_random_seed(config.model_config.seed)
        layer_utils.dispatch_cpu_unquantized_gemm = _keep_weight_plain
        self.model_runner = self.make_runner()

    def make_runner(self) -> Any:
        raise NotImplementedError


def cache_bytes(layer_bytes: Iterable[int]) -> int:
    """Room for one request of full length, where vLLM would take most of the machine."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(_LEAST_CACHE_BYTES, min(sum(layer_bytes), memory // 4))


def _refuse_experts(model: Any) -> None:
    if model.is_moe:
        raise NotImplementedError("The CPU engine cannot run a model with experts")


def _keep_weight_plain(layer: Any, remove_weight: bool) -> None:
    """On some CPUs vLLM would pack the weight for its C++ products."""
    layer.cpu_linear = torch.nn.functional.linear
