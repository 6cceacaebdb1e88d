"""Which kind of card the kernels are compiled for."""

import functools
from collections.abc import Mapping
from typing import Literal

import torch
import triton

# A kernel's tile sizes and compiler options, by the names that its launch takes.
Settings = Mapping[str, int]
Family = Literal["hopper", "cuda", "hip", "interpreter"]


@functools.cache
def family() -> Family:
    if triton.knobs.runtime.interpret:
        return "interpreter"
    target = triton.runtime.driver.active.get_current_target()
    if target.backend != "cuda":
        return "hip"
    return "hopper" if target.arch == 90 else "cuda"


@functools.cache
def processors() -> int:
    """Multiprocessors or compute units. Where kernels only compile, any number does."""
    if not torch.cuda.is_available():
        return 4
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)


def has_gluon() -> bool:
    """Gluon changes between versions. These are the two that our vLLMs install."""
    return bool(triton.__version__.startswith(("3.6.", "3.8.")))


def speaks_ptx() -> bool:
    return family() in ("hopper", "cuda")


def overlap() -> dict[str, bool]:
    """Launch arguments that let a kernel start while the one before it drains, where cards can."""
    return {"OVERLAP": True, "launch_pdl": True} if family() == "hopper" else {"OVERLAP": False}
