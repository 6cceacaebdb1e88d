"""The platform."""

from everytoken_engine.compat.cpu.v0_18 import device


class Platform(device.Platform):
    worker_class = f"{__package__}.worker.Worker"
