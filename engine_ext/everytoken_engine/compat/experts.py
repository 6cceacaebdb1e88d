"""vLLM's mixture of experts: its weights, what rules our kernels out, and stock's own run of it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm import envs
from vllm.forward_context import get_forward_context

from everytoken_engine.compat import layers, peers
from everytoken_engine.compat.weights import weight_of
from everytoken_kernels.experts.weights import Experts, Mlps, Order, Stack
from everytoken_kernels.linear.weights import SCALE_BLOCK
from everytoken_kernels.norm.kernel import rms_norm

# How each of stock's backends leaves the gate's rows among the others. The rest shuffle more.
_ORDERS = dict.fromkeys(["TRITON", "DEEPGEMM", "VLLM_CUTLASS", "OOT"], Order())
_16_BIT_ORDERS = _ORDERS | {
    "FLASHINFER_CUTLASS": Order(gate_last=True),
    "FLASHINFER_CUTEDSL": Order(gate_last=True, run=32),
}

# Stock takes its tiles from the nearest of these sizes in a table, or else by limits between them.
_TUNED_ROWS = (2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 128, 256, 512, 768, 1024, 1536, 2048, 3072)


def rows_that_compile(most: int) -> list[int]:
    """A step for each variant of stock's kernel, also among those just above where ours end.

    Triton compiles apart for multiples of 16.
    """
    sizes = (*_TUNED_ROWS, *range(4096, most, 4096), most // 16 * 16, most)
    near = {size + offset for size in sizes for offset in (-1, 0, 1, 16)}
    return sorted(rows for rows in near if 0 < rows <= most)


def _routed(mlp: Any) -> Any:
    """What owns the weights. From 0.35 on, that lies within what runs them."""
    return getattr(mlp.experts, "routed_experts", mlp.experts)


def _backend(routed: Any) -> str:
    """0.18.1 has no choice for INT8."""
    names = (f"{kind}_backend" for kind in ("unquantized", "fp8", "int8"))
    found = (getattr(routed.quant_method, name, None) for name in names)
    return next((str(each.name) for each in found if each is not None), "TRITON")


def _order(routed: Any) -> Order | None:
    orders = _16_BIT_ORDERS if routed.w13_weight.element_size() == 2 else _ORDERS
    return orders.get(_backend(routed))


def features(mlp: Any) -> dict[str, object]:
    """Those that our kernels lack, and whether each is on."""
    routed = _routed(mlp)
    has_values = all(hasattr(routed, name) for name in ("w13_weight", "w2_weight"))
    shared = mlp.shared_expert
    return {
        "expert parallelism": routed.moe_config.moe_parallel_config.use_ep or mlp.enable_eplb,
        f"the experts' format in {type(routed.quant_method).__name__}": not has_values,
        f"without --moe-backend triton, the experts' backend {_backend(routed)}": has_values
        and not _order(routed),
        "this kind of shared expert": shared is None
        or getattr(mlp, "replicate_shared_expert", False)
        or not all(map(weight_of, (shared.gate_up_proj, shared.down_proj))),
        "this kind of router": not routed.renormalize
        or not all(layers.is_unquantised(each) for each in (mlp.gate, mlp.shared_expert_gate)),
    }


def _routed_stack(routed: Any, name: str) -> Stack:
    found = (
        getattr(routed, f"{name}_{end}", None)
        for end in ("weight_scale_inv", "weight_scale", "scale")
    )
    return Stack(
        getattr(routed, f"{name}_weight"), next((each for each in found if each is not None), None)
    )


def _shared_stack(layer: Any) -> Stack:
    weight = weight_of(layer)
    assert weight is not None
    return Stack(weight.values[None], None if weight.scales is None else weight.scales[None])


def weights_of(mlp: Any) -> Experts:
    """Of a mixture with none of the `features`."""
    routed, shared = _routed(mlp), mlp.shared_expert
    order = _order(routed)
    assert order is not None
    return Experts(
        router=mlp.gate.weight,
        routed=Mlps(
            _routed_stack(routed, "w13")._replace(order=order), _routed_stack(routed, "w2")
        ),
        shared_gate=mlp.shared_expert_gate.weight,
        shared=Mlps(_shared_stack(shared.gate_up_proj), _shared_stack(shared.down_proj)),
        top=routed.top_k,
    )


def padding(rows: int) -> torch.Tensor | None:
    """Which of the running step's rows only fill a graph, where vLLM says so."""
    marks: torch.Tensor | None = getattr(get_forward_context(), "is_padding", None)
    if marks is None or len(marks) < rows or not getattr(envs, "VLLM_MOE_SKIP_PADDING", False):
        return None
    return marks[:rows]


@contextlib.contextmanager
def found_by_name() -> Iterator[None]:
    """Stock may find a layer's experts by counting calls, which holds only if all make one."""
    context = get_forward_context()
    counted, context.all_moe_layers = context.all_moe_layers, None
    try:
        yield
    finally:
        context.all_moe_layers = counted


def run_stock(layer: Any, normed: torch.Tensor) -> tuple[torch.Tensor, bool]:
    """A decoder layer's mixture, and whether that is yet to be summed over the ranks."""
    with found_by_name():
        return layer.mlp(normed), getattr(layer, "mlp_output_is_partial", False)


def peer(case: Any, inputs: Any) -> Callable[[], object]:
    """Stock's Triton experts. It can hide the shared one on another stream, so that is left out."""
    from vllm.model_executor.layers.fused_moe import config, fused_experts, fused_topk

    x, norm, layer = inputs.x, inputs.norm, inputs.layer
    gate_up, down = layer.routed
    scales = {
        "w1_scale": gate_up.scales,
        "w2_scale": down.scales,
        "a1_scale": None,
        "a2_scale": None,
    }
    quantised = None
    if case.weights == "fp8-block":
        quantised = config.fp8_w8a8_moe_quant_config(**scales, block_shape=[SCALE_BLOCK] * 2)
    elif case.weights:
        make = getattr(config, f"{case.weights.partition('-')[0]}_w8a8_moe_quant_config")
        quantised = make(**scales, per_act_token_quant=case.weights != "fp8-tensor")

    def call() -> object:
        normed = rms_norm(x, norm)
        scores = peers.product(normed, layer.router, None)
        shares, chosen, _ = fused_topk(normed, scores, layer.top, renormalize=True)
        return fused_experts(
            normed, gate_up.values, down.values, shares, chosen, quant_config=quantised
        )

    return call
