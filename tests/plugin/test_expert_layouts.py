"""How vLLM's experts are read in the formats and backends that need a card to load."""

from types import SimpleNamespace

import pytest
import torch
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from everytoken_engine.compat import experts
from everytoken_engine.compat.steps import Limits
from everytoken_engine.models.shapes import Shapes
from everytoken_engine.operations.experts import _trials
from everytoken_engine.settings import first_unsupported
from everytoken_kernels.experts import tiles
from everytoken_kernels.experts.cases import ExpertsCase
from everytoken_kernels.experts.weights import Order

FP8 = torch.float8_e4m3fn


def projection(n, k):
    weight = torch.zeros(n, k, dtype=torch.bfloat16)
    method = UnquantizedLinearMethod()
    return SimpleNamespace(
        weight=weight, quant_method=method, input_size=k, output_partition_sizes=[n]
    )


def mixture(dtype, backend, *, scales=None, name="weight_scale", use_ep=False):
    """Of 4 experts, 256 wide, on a stream of 384. `scales` takes a matrix's shape."""
    routed = SimpleNamespace(
        quant_method=SimpleNamespace(fp8_backend=SimpleNamespace(name=backend)),
        moe_config=SimpleNamespace(moe_parallel_config=SimpleNamespace(use_ep=use_ep)),
        renormalize=True,
        top_k=2,
    )
    for matrix, shape in {"w13": (512, 384), "w2": (384, 256)}.items():
        setattr(routed, f"{matrix}_weight", torch.zeros(4, *shape).to(dtype))
        if scales:
            setattr(routed, f"{matrix}_{name}", torch.ones(4, *scales(*shape)))
    return SimpleNamespace(
        experts=SimpleNamespace(routed_experts=routed),
        enable_eplb=False,
        gate=projection(4, 384),
        shared_expert_gate=projection(1, 384),
        shared_expert=SimpleNamespace(
            gate_up_proj=projection(512, 384), down_proj=projection(384, 256)
        ),
    )


def by_block(n, k):
    return n // 128, k // 128


@pytest.mark.parametrize(
    ("mlp", "weights", "order"),
    [
        (mixture(torch.bfloat16, "TRITON"), None, Order()),
        (mixture(torch.bfloat16, "FLASHINFER_CUTEDSL"), None, Order(gate_last=True, run=32)),
        (mixture(FP8, "TRITON", scales=by_block, name="weight_scale_inv"), "fp8-block", Order()),
        (mixture(FP8, "VLLM_CUTLASS", scales=lambda n, k: ()), "fp8-tensor", Order()),
        (mixture(torch.int8, "TRITON", scales=lambda n, k: (n, 1)), "int8", Order()),
    ],
)
def test_each_format_gets_its_case(mlp, weights, order):
    assert first_unsupported(experts.features(mlp)) is None
    assert ExpertsCase.like(experts.weights_of(mlp)) == ExpertsCase(
        rows=1, hidden=384, width=256, experts=4, top=2, weights=weights, order=order
    )


@pytest.mark.parametrize(
    ("mlp", "reason"),
    [
        (mixture(torch.bfloat16, "TRITON", use_ep=True), "expert parallelism"),
        (mixture(torch.bfloat16, "AITER"), "backend AITER"),
        (mixture(FP8, "FLASHINFER_CUTLASS", scales=by_block), "backend FLASHINFER_CUTLASS"),
    ],
)
def test_what_lies_otherwise_stays_stock(mlp, reason):
    assert reason in first_unsupported(experts.features(mlp))


@pytest.mark.parametrize(
    "mlp",
    [
        mixture(torch.uint8, "TRITON", scales=lambda n, k: (n, k // 32)),
        mixture(torch.int8, "TRITON", scales=by_block),
        mixture(FP8, "TRITON"),
    ],
)
def test_other_formats_are_refused(mlp):
    with pytest.raises(ValueError, match="scale"):
        ExpertsCase.like(experts.weights_of(mlp))


@pytest.mark.parametrize("ours", [0, 64, 128])
@pytest.mark.parametrize(("count", "top"), [(64, 8), (256, 8), (512, 10)])
def test_the_warm_up_reaches_each_of_stocks_tiles_at_each_alignment(count, top, ours):
    from vllm.model_executor.layers.fused_moe.fused_moe import get_default_config

    table = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)

    def variants(sizes):
        found = set()
        for rows in (each for each in sizes if each > ours):
            default = get_default_config(rows, count, 512, 2048, top, None)
            nearest = min(table, key=lambda size: abs(size - rows))
            found |= {(tile, rows * top % 16 == 0) for tile in (str(default), nearest)}
        return found

    assert variants(experts.rows_that_compile(5000)) == variants(range(1, 5001))


@pytest.mark.parametrize(
    ("card", "weights", "requests", "most"),
    [
        ("hopper", "int8", 256, 128),
        ("hopper", "int8", 20, 32),
        ("hopper", "fp8-block", 256, 64),
        ("hopper", None, 256, 64),
        ("hip", "int8", 256, 64),
    ],
)
def test_steps_over_64_rows_are_ours_only_where_they_gain(
    monkeypatch, card, weights, requests, most
):
    monkeypatch.setattr(tiles, "family", lambda: card)
    case = ExpertsCase(rows=1, hidden=2048, width=512, experts=256, top=8, weights=weights)
    limits = Limits(dtype="bfloat16", context=4096, chunk=4096, requests=requests)
    assert max(_trials(case, Shapes(limits=limits))) == most
