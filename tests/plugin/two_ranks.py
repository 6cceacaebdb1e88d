"""A worker for tensor parallelism on one card. NCCL refuses that, so the ranks meet over gloo."""

from unittest import mock

import torch
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.platforms import current_platform
from vllm.v1.worker import gpu_worker


class ThroughHost(DeviceCommunicatorBase):
    ca_comm = pynccl_comm = None

    def all_reduce(self, input_):
        total = input_.float().cpu()
        torch.distributed.all_reduce(total, group=self.cpu_group)
        return total.to(input_)

    def all_gather(self, input_, dim=-1):
        own = input_.float().cpu().contiguous()
        parts = [torch.empty_like(own) for _ in range(self.world_size)]
        torch.distributed.all_gather(parts, own, group=self.cpu_group)
        return torch.cat(parts, dim).to(input_)


class Worker(gpu_worker.Worker):
    def init_device(self):
        platform = type(current_platform)
        platform.dist_backend = "gloo"
        platform.get_device_communicator_cls = lambda *_: f"{__name__}.ThroughHost"
        self.local_rank = 0
        with mock.patch.object(torch.accelerator, "device_count", return_value=2):
            super().init_device()
