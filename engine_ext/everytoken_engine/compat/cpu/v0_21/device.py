"""The platform."""

from everytoken_engine.compat.cpu.device import TorchCpuPlatform
from everytoken_engine.compat.cpu.v0_18 import device


class Platform(TorchCpuPlatform):
    worker_class = f"{__package__}.worker.Worker"
    attention_backend_class = device.Platform.attention_backend_class
