"""The 8-bit product in plain PyTorch.

For INT8, both operands are first turned by the same Hadamard matrix, 64 columns at a time. That
leaves the product as it was, and spreads an outlier over 64 values. FP8's steps follow each value's
size, so turning only costs it accuracy. Each row then gets a scale of its own.
"""

import functools

import torch

SPREAD = 64
LEAST_PEAK = 1e-12
# Each format's type and largest value.
FORMATS = {"int8": (torch.int8, 127.0), "fp8": (torch.float8_e4m3fn, 448.0)}


def fits(n: int, k: int) -> bool:
    """Narrow weights are gates and routers: cheap, and sensitive."""
    return k % SPREAD == 0 and n >= 256


@functools.cache
def rotation(kind: str, device: torch.device, dtype: torch.dtype) -> torch.Tensor | None:
    """Orthonormal, and exact in every type, as Hadamard's entries are 1/8 and -1/8."""
    if kind == "fp8":
        return None
    matrix = torch.full((1, 1), SPREAD**-0.5, dtype=dtype)
    while len(matrix) < SPREAD:
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
    return matrix.to(device)


def quantise(x: torch.Tensor, kind: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The turned rows in the format's steps, as fp32, and their scales."""
    dtype, largest = FORMATS[kind]
    matrix = rotation(kind, x.device, torch.float32)
    turned = x.float()
    if matrix is not None:
        turned = (turned.unflatten(1, (-1, SPREAD)) @ matrix).flatten(1)
    peaks = turned.abs().amax(1, keepdim=True).clamp_min(LEAST_PEAK)
    # Many 16-bit values fall midway between two steps of FP8, where the last bit decides. So this
    # is the kernel's arithmetic: `largest / peaks` would multiply by a rounded reciprocal.
    steps = turned * torch.div(torch.full_like(peaks, largest), peaks)
    return steps.round() if kind == "int8" else steps.to(dtype).float(), peaks / largest


def linear(x: torch.Tensor, weight: torch.Tensor, kind: str) -> torch.Tensor:
    (x, x_scales), (weight, weight_scales) = quantise(x, kind), quantise(weight, kind)
    return x @ weight.T * x_scales * weight_scales.T
