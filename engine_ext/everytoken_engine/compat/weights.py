"""A projection's weight where vLLM left it after loading, if it is in a format that we read."""

from typing import Any, NamedTuple

import torch

from everytoken_engine.compat import layers
from everytoken_kernels.linear.weights import SCALE_BLOCK

_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)


class Weight(NamedTuple):
    values: torch.Tensor  # (outputs, inputs)
    scales: torch.Tensor | None = None
    format: str | None = None  # as the kernels' cases name it; None for 16 bits


def weight_of(layer: Any) -> Weight | None:
    """Shapes and types cannot show that a build has shuffled the bytes. Only running it can."""
    n, k = layers.features(layer)
    values = getattr(layer, "weight", None)
    if not isinstance(values, torch.Tensor) or values.dim() != 2 or k % 8:
        return None
    if layers.is_unquantised(layer):
        return Weight(values) if values.shape == (n, k) and values.is_contiguous() else None
    if values.stride(0) == 1:  # most of vLLM's 8-bit products take the transposed view
        values = values.t()
    scales = getattr(layer, "weight_scale_inv", None)  # despite its name, it multiplies
    scales = getattr(layer, "weight_scale", None) if scales is None else scales
    if values.shape != (n, k) or values.stride(1) != 1 or k % 16:
        return None
    if not isinstance(scales, torch.Tensor) or scales.dtype != torch.float32:
        return None
    by_channel = scales.shape in ((n,), (n, 1))
    if values.dtype == torch.int8:
        return Weight(values, scales, "int8") if by_channel else None
    formats = {
        "fp8-tensor": scales.numel() == 1,
        "fp8-channel": by_channel,
        "fp8-block": scales.shape == (-(-n // SCALE_BLOCK), -(-k // SCALE_BLOCK)),
    }
    found = next((name for name, fits in formats.items() if fits), None)
    return Weight(values, scales, found) if found and values.dtype in _FP8 else None
