"""Low-precision prefill on the CPU engine, through the kernel's reference."""

from typing import Any

import torch
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from everytoken_kernels.eight_bit import reference


class EightBitMethod(UnquantizedLinearMethod):
    def __init__(self, kind: str, least_rows: int) -> None:
        self._kind = kind
        self._least_rows = least_rows

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        rows = x.reshape(-1, x.shape[-1])
        if len(rows) < self._least_rows:
            exact: torch.Tensor = super().apply(layer, x, bias)
            return exact
        out = reference.linear(rows, layer.weight, self._kind).to(x.dtype).view(*x.shape[:-1], -1)
        return out if bias is None else out + bias
