"""What the products' cases alone do not show: other cards' tiles, splits, layouts, bad input."""

import pytest
import torch

from everytoken_kernels.card import speaks_ptx
from everytoken_kernels.case import error
from everytoken_kernels.linear import tiles
from everytoken_kernels.linear.cases import LinearCase, SharedNormCase
from everytoken_kernels.linear.kernel import LIBRARY, linear, new_arrivals
from tests.kernels import shapes
from tests.kernels.shapes import DEVICE, DTYPE

FUSED = [{"side": 3, "normed": True}, {"gated": True, "normed": True}, {"residual": True}]


@pytest.mark.parametrize("rows", [3, 20])
@pytest.mark.parametrize("fused", [{"gated": True}, {"residual": True}, {"side": 8}])
def test_library_product_with_our_norms_and_gates(rows, fused):
    case = LinearCase(rows=rows, n=48, k=80, normed=True, dtype=shapes.DTYPE, **fused)
    assert case.checker(shapes.DEVICE)(LIBRARY) < case.tolerance


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(
    ("fused", "weights"), [*zip(FUSED, ["fp8-block", "int8", None], strict=True)]
)
def test_the_tiles_of_a_dcu(rows, fused, weights):
    case = LinearCase(rows=rows, n=6, k=4224, weights=weights, dtype=DTYPE, **fused)
    check = case.checker(DEVICE)
    for settings in tiles.portable(case.product, amd=True):
        assert check(settings) < case.tolerance, settings


@pytest.mark.parametrize("shared", [{}, {"SPLIT_TILES": 1}])
@pytest.mark.parametrize("fused", FUSED)
def test_split_columns_give_the_same_bits_each_time(fused, shared):
    case = LinearCase(rows=5, n=70, k=640, dtype=DTYPE, **fused)
    inputs = case.inputs(DEVICE)
    settings = {**tiles.portable(case.product, amd=False)[0], "SPLITS": 3, **shared}
    first, second = (case.run(inputs, settings) for _ in range(2))
    for one, other, expected in zip(first, second, case.expect(inputs), strict=True):
        assert error(one, expected) < case.tolerance
        assert torch.equal(one, other)


def shared_norm(rows, fused, *, splits=1, weights=None):
    first = LinearCase(rows=rows, n=384, k=640, residual=True, weights=weights, dtype=DTYPE)
    second = LinearCase(rows=rows, n=70, k=384, weights=weights, dtype=DTYPE, **fused)
    own = [
        {**tiles.portable(each.product, amd=False)[0], "SPLITS": splits} for each in (first, second)
    ]
    return SharedNormCase(first=first, second=second, tiles=tuple(own), dtype=DTYPE)


@pytest.mark.parametrize(("rows", "splits", "weights"), [(3, 1, None), (17, 3, "fp8-block")])
@pytest.mark.parametrize("fused", FUSED[:2])
def test_two_products_share_the_norm_between_them(fused, rows, splits, weights):
    case = shared_norm(rows, fused, splits=splits, weights=weights)
    assert case.checker(DEVICE)({}) < case.tolerance


def test_a_shared_norm_takes_a_stream_that_nearly_fills_fp16():
    case = shared_norm(2, FUSED[0])
    first, second = inputs = case.inputs(DEVICE)
    first.residual[:, 5], second.norm.weight[5] = 60_000, 9
    for out, expected in zip(case.run(inputs, {}), case.expect(inputs), strict=True):
        assert error(out, expected) < case.tolerance


@pytest.mark.parametrize("rows", [1, 65])
def test_a_product_that_cannot_share_a_norm_says_so(rows):
    case = LinearCase(rows=rows, n=64, k=64, normed=True, dtype=DTYPE)
    inputs = case.inputs(DEVICE)
    halves = [{"squares": torch.ones(rows, 1, device=DEVICE)}]
    halves += [{"next_norm": inputs.norm}] * (rows == 1)  # after the library, it is done whole
    for half in halves:
        with pytest.raises(ValueError, match="cannot share a norm"):
            linear(**inputs._asdict(), settings=case.candidates()[0], **half)


@pytest.mark.parametrize("rows", [1, 2, 20])
@pytest.mark.parametrize("kind", [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.int8])
def test_every_8_bit_value_is_read_exactly(kind, rows):
    values = torch.arange(256, device=DEVICE).to(torch.uint8).view(kind)
    weight = torch.zeros((256, 128), dtype=torch.uint8, device=DEVICE)
    weight[:, :4] = values.view(torch.uint8).masked_fill(values.float().isnan(), 0)[:, None]
    x = torch.eye(4, 128, dtype=getattr(torch, DTYPE), device=DEVICE).repeat(5, 1)[:rows]
    given = {"scales": torch.ones(1, device=DEVICE), "arrivals": new_arrivals(DEVICE)}
    for settings in LinearCase(rows=rows, n=256, k=128, weights="int8").candidates():
        if kind == torch.float8_e4m3fnuz and speaks_ptx():
            with pytest.raises(ValueError, match="AMD's FP8"):
                linear(x, weight.view(kind), settings, **given)
            continue
        (out,) = linear(x, weight.view(kind), settings, **given)
        assert torch.equal(out.float(), values.float().nan_to_num().expand(rows, -1)), settings


@pytest.mark.parametrize("weights", ["fp8-tensor", "int8"])
@pytest.mark.parametrize("size", [0, 2**-12, 1.99, 2**12, float("nan")])
def test_the_largest_8_bit_weights_take_inputs_of_any_size(weights, size):
    case = LinearCase(rows=1, n=8, k=1024, weights=weights, dtype=DTYPE)
    inputs = case.inputs(DEVICE)
    inputs.weight.view(torch.int8).fill_(126)  # 448 in FP8
    inputs.x.fill_(size)
    inputs.x[0, ::3] *= 2**-9
    inputs.scales.fill_(2**-16)
    (expected,) = case.expect(inputs)
    for settings in case.candidates():
        (out,) = case.run(inputs, settings)
        torch.testing.assert_close(out.float(), expected.float(), rtol=5e-3, atol=0, equal_nan=True)


@pytest.mark.parametrize("rows", [1, 4])
def test_padded_rows_and_transposed_scales_are_read_where_they_lie(rows):
    case = LinearCase(rows=rows, n=512, k=256, gated=True, weights="fp8-block", dtype=DTYPE)
    inputs = case.inputs(DEVICE)
    padded = torch.full((512, 512), 126, dtype=torch.uint8, device=DEVICE).view(inputs.weight.dtype)
    moved = inputs._replace(
        weight=padded[:, :256].copy_(inputs.weight), scales=inputs.scales.T.contiguous().T
    )
    for settings in case.candidates():
        assert error(*case.run(moved, settings), *case.expect(inputs)) < case.tolerance


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda given: {"weight": given.weight.T}, "unsupported weight"),
        (lambda given: {"weight": given.weight.view(torch.float8_e5m2)}, "only INT8 and E4M3"),
        (lambda given: {"scales": None}, "only INT8 and E4M3"),
        (lambda given: {"scales": given.scales.half()}, "in fp32"),
        (lambda given: {"scales": given.scales.repeat(2, 1)}, "do not fit"),
        (lambda given: {"x": given.x.repeat(40, 1)}, "cannot multiply"),
    ],
)
def test_what_a_product_cannot_read_is_refused(change, reason):
    case = LinearCase(rows=2, n=256, k=256, weights="fp8-block", dtype=DTYPE)
    inputs = case.inputs(DEVICE)
    with pytest.raises(ValueError, match=reason):
        case.run(inputs._replace(**change(inputs)), case.candidates()[0])
