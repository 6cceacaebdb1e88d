"""Projections: our kernels for few rows, 8 bits for many if asked, and the library in between."""

import functools
from typing import Any

import torch
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.utils.torch_utils import direct_register_custom_op

from everytoken_engine import stock
from everytoken_engine.plan import PLAN
from everytoken_engine.survey import Projection
from everytoken_engine.trials import ROW_LIMITS, projection_name
from everytoken_kernels.eight_bit.kernel import linear_8bit
from everytoken_kernels.linear.kernel import LIBRARY, linear
from everytoken_kernels.norm.kernel import rms_norm
from everytoken_kernels.norm.reference import Norm

_name = functools.cache(projection_name)


def project(
    x: torch.Tensor,
    weight: torch.Tensor,
    norm: Norm | None = None,
    side: torch.Tensor | None = None,
    gated: bool = False,
    residual: torch.Tensor | None = None,
    adds: bool = False,  # whether the first rank adds a residual, even if this one does not
) -> tuple[torch.Tensor, ...]:
    x, rows = x.contiguous(), len(x)
    n, k = weight.shape
    shape = Projection(n, k, 0 if side is None else len(side), norm is not None, gated, adds)
    large = rows >= PLAN.eight_bit_rows and PLAN.settings.get(_name(shape, "large"))
    if large and PLAN.eight_bit:
        beside = []
        if side is not None:
            x, norm = x if norm is None else rms_norm(x, norm), None
            beside = [stock.product(x, side)]
        out = linear_8bit(
            x, weight, PLAN.eight_bit, large, norm=norm, gated=gated, residual=residual
        )
        return out, *beside
    limit = next((each for each in ROW_LIMITS if 0 < rows <= each), 0)
    return linear(
        *(x, weight, PLAN.settings.get(_name(shape, limit), LIBRARY)),
        norm=norm,
        side_weight=side,
        gated=gated,
        residual=residual,
        library=stock.product,
    )


def _product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return project(x.reshape(-1, x.shape[-1]), weight)[0].view(*x.shape[:-1], len(weight))


def _fake_product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


# vLLM drops Dynamo's guards, so a branch on the number of rows must be inside an operator.
direct_register_custom_op("everytoken_product", _product, fake_impl=_fake_product)


class _Product:
    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        out: torch.Tensor = torch.ops.vllm.everytoken_product(x, layer.weight)
        return out if bias is None else out + bias


class LinearMethod(_Product, UnquantizedLinearMethod):
    pass


class HeadMethod(_Product, UnquantizedEmbeddingMethod):
    pass
