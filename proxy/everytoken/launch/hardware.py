"""Decides between a card and the CPU, from device files and the PCI bus, without torch."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from everytoken.errors import UserError

CPU_HINT = "To serve on the CPU instead, set EVERYTOKEN_CPU=1"

_DEVICE_FILES = {
    "dev/nvidia[0-9]*": "an NVIDIA card",
    "usr/lib/wsl/lib/libcuda.so*": "an NVIDIA card",
    "etc/nv_tegra_release": "an NVIDIA card",
    "dev/mkfd": "a Hygon DCU",
    "dev/kfd": "a ROCm card",
}
# By vendor, the PCI classes of its cards: 03 display, 0b40 co-processor, 12 accelerator. The
# vendors also make bridges, and AMD's plain display class is mostly graphics inside a CPU.
_PCI_CARDS = {
    "0x10de": ("an NVIDIA card", ("0x03", "0x12")),
    "0x1002": ("a ROCm card", ("0x0380", "0x12")),
    "0x1d94": ("a Hygon DCU", ("0x03", "0x0b40", "0x12")),
}


@dataclass(frozen=True)
class Hardware:
    is_cpu: bool
    description: str  # completes "starting MODEL on ..."


def choose_hardware(env: Mapping[str, str], root: Path = Path("/")) -> Hardware:
    """The CPU is chosen only when it is asked for, or when there is no trace of a card."""
    asked = env.get("EVERYTOKEN_CPU", "")
    if asked not in ("", "0", "1"):
        raise UserError(f"EVERYTOKEN_CPU must be 1 or 0, not {asked!r}")
    if asked == "1":
        return Hardware(True, "the CPU, as EVERYTOKEN_CPU=1 asks")
    for pattern, card in _DEVICE_FILES.items():
        if any(root.glob(pattern)):
            return Hardware(False, card)
    # Without device files the driver may yet load on first use. If not, vLLM fails, and says so.
    if on_bus := _card_on_bus(root):
        return Hardware(False, f"{on_bus} whose driver is not loaded, or not in this container")
    if asked == "0":
        return Hardware(False, "whatever card vLLM finds, as EVERYTOKEN_CPU=0 asks")
    return Hardware(True, "the CPU, because this machine has no GPU")


def _card_on_bus(root: Path) -> str | None:
    for device in root.glob("sys/bus/pci/devices/*"):
        with contextlib.suppress(OSError, KeyError):
            card, classes = _PCI_CARDS[(device / "vendor").read_text().strip()]
            if (device / "class").read_text().startswith(classes):
                return card
    return None
