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
def rotation(kind: str, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Orthonormal, and exact in every type, as Hadamard's entries are 1/8 and -1/8."""
    if kind == "fp8":
        return torch.eye(SPREAD, dtype=dtype, device=device)
    matrix = torch.full((1, 1), SPREAD**-0.5, dtype=dtype)
    while len(matrix) < SPREAD:
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
    return matrix.to(device)


def quantise(x: torch.Tensor, kind: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The turned rows in the format's steps, as fp32, and their scales."""
    dtype, largest = FORMATS[kind]
    matrix = rotation(kind, x.device, torch.float32)
    turned = (x.float().unflatten(1, (-1, SPREAD)) @ matrix).flatten(1)
    scales = turned.abs().amax(1, keepdim=True).clamp_min(LEAST_PEAK) / largest
    steps = turned / scales
    return steps.round() if kind == "int8" else steps.to(dtype).float(), scales


def linear(x: torch.Tensor, weight: torch.Tensor, kind: str) -> torch.Tensor:
    (x, x_scales), (weight, weight_scales) = quantise(x, kind), quantise(weight, kind)
    return x @ weight.T * x_scales * weight_scales.T
