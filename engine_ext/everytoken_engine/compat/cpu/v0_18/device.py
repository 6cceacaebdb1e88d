"""The platform."""

from everytoken_engine.compat.cpu.device import TorchCpuPlatform


class Platform(TorchCpuPlatform):
    worker_class = f"{__package__}.worker.Worker"
    attention_backend_class = f"{__package__}.attention.Backend"
