"""Layers' weights where vLLM left them after loading, as the kernels take them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from everytoken_engine.compat import layers
from everytoken_kernels.gdn.reference import Weights
from everytoken_kernels.linear.weights import SCALE_BLOCK
from everytoken_kernels.norm.reference import Norm
from everytoken_kernels.rotary.reference import Rotary

_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)


class Weight(NamedTuple):
    values: torch.Tensor  # (outputs, inputs)
    scales: torch.Tensor | None = None
    format: str | None = None  # as the kernels' cases name it; None for 16 bits


def weight_of(layer: Any) -> Weight | None:
    """A projection's, if we read its format. Only running it shows how a build orders the bytes."""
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


def known_weight(layer: Any) -> Weight:
    """Of a layer that is known to be in a format that we read."""
    weight = weight_of(layer)
    assert weight is not None, "a layer in another format is no site"
    return weight


def norm_of(module: Any) -> Norm:
    return Norm(weight=module.weight, eps=module.variance_epsilon)


def rotary_of(module: Any, *, q_norm: Any, k_norm: Any) -> Rotary:
    return Rotary(
        q_norm=norm_of(q_norm),
        k_norm=norm_of(k_norm),
        cos_sin=module.cos_sin_cache,
        sections=module.mrope_section,
    )


def gdn_weights(layer: Any) -> Weights:
    return Weights(conv=layer.conv1d.weight.squeeze(1), a_log=layer.A_log, dt_bias=layer.dt_bias)


def gdn_norm(layer: Any) -> Norm:
    return Norm(weight=layer.norm.weight, eps=layer.norm.eps)


def first_transposed(*, projections: Iterable[Any], gdn: Iterable[Any]) -> str | None:
    """Says which weight has its layer's shape in reverse, if any has."""
    expected: list[tuple[Any, tuple[int, ...]]] = [
        (layer, layers.features(layer)) for layer in projections if layers.is_unquantised(layer)
    ]
    for layer in gdn:
        own = layers.gdn_shape(layer)
        expected.append((layer.conv1d, (own.channels, 1, own.taps)))
    for layer, shape in expected:
        if layer.weight.shape == shape[::-1] != shape:
            return f"{layers.name_of(layer)} is stored transposed, as {tuple(layer.weight.shape)}"
    return None
