from dataclasses import replace

import pytest
import torch

from everytoken_kernels.card import family
from everytoken_kernels.case import error
from everytoken_kernels.experts import reference
from everytoken_kernels.experts.cases import ExpertsCase
from everytoken_kernels.experts.kernel import experts
from everytoken_kernels.experts.tiles import MAX_ROWS, Slices, Tile, Tiles, tiles_of
from everytoken_kernels.experts.weights import Order, Stack
from everytoken_kernels.linear.parts import HEADROOM
from everytoken_kernels.norm.reference import rms_norm
from tests.kernels.shapes import DEVICE, DTYPE

SMALL = ExpertsCase(dtype=DTYPE, rows=1, hidden=256, width=128, experts=12, top=3)
SLICED = replace(SMALL, hidden=512, width=256, weights="fp8-block", shared_weights="fp8-block")
on_hopper = pytest.mark.skipif(family() != "hopper", reason="no interpreter runs Gluon")


def first_tiles(case):
    return tiles_of(case.candidates()[0])


def assert_right(case, inputs=None, tiles=None):
    inputs = inputs or case.inputs(DEVICE)
    (out,) = case.run(inputs, (tiles or first_tiles(case)).settings())
    assert error(out, *case.expect(inputs)) < case.tolerance


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("kind", [None, "fp8-block", "fp8-channel", "int8"])
def test_each_format_matches_the_reference(rows, kind):
    case = replace(SMALL, rows=rows, weights=kind, shared_weights=kind, residual=kind != "int8")
    assert case.checker(DEVICE)(case.candidates()[0]) < case.tolerance


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "kind"), [(1, None), (1, "int8"), (3, "fp8-block")])
def test_the_widths_of_the_122b_match_the_reference(rows, kind):
    large = replace(SMALL, hidden=3072, width=1024, experts=4, top=2)
    assert_right(replace(large, rows=rows, weights=kind, shared_weights=kind))


@pytest.mark.parametrize(("grouped", "stages"), [(False, 0), (True, 0), (True, 2)])
def test_several_tiles_and_steps_with_a_shared_expert_in_another_format(grouped, stages):
    case = replace(SMALL, rows=2, hidden=384, width=256, top=2, weights="fp8-block")
    tile = Tile(128 if DEVICE == "cpu" else 16, 128, 4, stages, splits=2)
    assert_right(case, tiles=Tiles(grouped, up=tile, down=tile))


@pytest.mark.parametrize("rows", [1, 2])
def test_more_experts_than_a_piece_of_keys(rows):
    assert_right(replace(SMALL, rows=rows, hidden=64, width=32, experts=200, top=8))


@pytest.mark.parametrize("rows", [1, 3])
def test_ties_go_to_the_lower_expert(rows):
    case = replace(SMALL, rows=rows)
    inputs = case.inputs(DEVICE)
    router = inputs.layer.router
    router[6:] = router[:6]  # so the third and the fourth are equal
    assert_right(case, inputs)
    router.zero_()
    assert reference.choose(inputs.x, inputs.layer)[0].tolist() == [[0, 1, 2]] * rows
    assert_right(case, inputs)


@pytest.mark.parametrize("rows", [37, pytest.param(MAX_ROWS - 3, marks=pytest.mark.slow)])
def test_more_rows_on_one_expert_than_a_group_holds(rows):
    case = replace(SMALL, rows=rows, hidden=64, width=32, experts=4, top=2)
    inputs = case.inputs(DEVICE)
    assert_right(case, inputs)
    inputs.layer.router.zero_()
    assert_right(case, inputs)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("grouped", [False, True])
def test_padding_rows_of_any_value_leave_the_others_alone(grouped):
    case = replace(SMALL, rows=5, hidden=64, width=32)
    x, norm, layer, padding = case.inputs(DEVICE)
    expected = reference.experts(x, norm, layer, residual=True)[[1, 4]]
    x[0], x[2], x[3] = float("nan"), float("-inf"), 0
    (out,) = experts(x, norm, layer, padding, first_tiles(replace(case, rows=5 if grouped else 1)))
    assert error(out[[1, 4]], expected) < case.tolerance
    assert not out[3].any()


def test_rows_that_are_marked_as_padding_read_no_expert():
    case = replace(SMALL, rows=3, hidden=64, width=32)
    inputs = x, norm, layer, padding = case.inputs(DEVICE)
    (expected,) = case.expect(inputs)
    padding[0] = padding[2] = True
    unused = torch.ones(case.experts, dtype=torch.bool, device=DEVICE)
    unused[reference.choose(rms_norm(x, norm), layer)[0][1]] = False
    layer.routed.down.values[unused] = float("nan")
    (out,) = experts(*inputs, first_tiles(case))
    assert error(out[1:2], expected[1:2]) < case.tolerance
    assert out.isfinite().all()


@pytest.mark.parametrize("rows", [1, 2])
def test_the_gate_can_lie_as_flashinfer_leaves_it(rows):
    case = replace(SMALL, rows=rows, hidden=32, width=64, top=2)
    inputs = case.inputs(DEVICE)
    (expected,) = case.expect(inputs)
    gate, up = inputs.layer.routed.gate_up.values.chunk(2, 1)
    in_runs = torch.stack([each.unflatten(1, (-1, 32)) for each in (up, gate)], 2).flatten(1, 3)
    for values, order in [(torch.cat([up, gate], 1), Order(True)), (in_runs, Order(True, 32))]:
        routed = inputs.layer.routed._replace(gate_up=Stack(values, order=order))
        moved = inputs._replace(layer=inputs.layer._replace(routed=routed))
        for (out,) in (case.run(moved, case.candidates()[0]), case.expect(moved)):
            assert error(out, expected) < case.tolerance


@on_hopper
@pytest.mark.parametrize(
    ("rows", "shape"),
    [
        (3, {}),
        (13, {"experts": 200, "top": 8}),
        (31, {"width": 384}),
        (4, {"hidden": 3072, "width": 1024}),
        (32, {"hidden": 3072, "width": 1024}),
    ],
)
def test_slices_are_right_with_ties_and_with_all_rows_on_one_expert(rows, shape):
    case = replace(SLICED, rows=rows, **shape)
    assert isinstance(first_tiles(case), Slices)
    inputs = case.inputs(DEVICE)
    assert_right(case, inputs)
    router = inputs.layer.router
    router[:] = router[:2].repeat(len(router) // 2, 1)
    assert_right(case, inputs)
    router.zero_()
    assert_right(case, inputs)


@on_hopper
@pytest.mark.parametrize("is_marked", [False, True])
def test_slices_leave_rows_alone_beside_padding_of_any_value(is_marked):
    case = replace(SLICED, rows=9)
    inputs = x, _, _, padding = case.inputs(DEVICE)
    (expected,) = case.expect(inputs)
    real, idle = [1, 3, 8], [0, 2, 4, 5, 6, 7]  # a whole group of the shared expert's among them
    x[idle], padding[idle] = 0, is_marked
    x[0], x[2] = float("nan"), float("-inf")
    (out,) = experts(*inputs, first_tiles(case))
    assert error(out[real], expected[real]) < case.tolerance
    assert not out[4:8].any()


@on_hopper
@pytest.mark.parametrize(
    ("rows", "kind"), [(33, None), (33, "fp8-block"), (64, "int8"), (65, "int8"), (128, "int8")]
)
def test_the_largest_steps_are_right_with_padding_and_with_all_rows_on_one_expert(rows, kind):
    case = replace(SLICED, rows=rows, experts=40, top=8, weights=kind, shared_weights=kind)
    inputs = x, _, layer, padding = case.inputs(DEVICE)
    (expected,) = case.expect(inputs)
    given = x.clone()
    given[1::3], padding[1::3] = float("nan"), True
    (out,) = case.run(inputs._replace(x=given), case.candidates()[0])
    assert error(out[~padding], expected[~padding]) < case.tolerance
    padding.zero_()
    layer.router.zero_()
    assert_right(case, inputs)


@on_hopper
@pytest.mark.parametrize("outlier", [1, 1000])
def test_two_terms_of_fp8_are_as_exact_as_bf16(outlier):
    case = replace(SLICED, rows=16, hidden=2048, residual=False)
    inputs = x, norm, layer, _ = case.inputs(DEVICE)
    norm.weight[5] *= outlier
    x[:] = case.stream(norm, layer)
    (expected,) = case.expect(inputs)
    sliced, widened = (error(*case.run(inputs, each), expected) for each in case.candidates()[:2])
    assert sliced < 1.25 * widened


def test_it_begins_the_next_norm():
    case = replace(SMALL, rows=3, hidden=96, width=32)
    x, norm, layer, padding = case.inputs(DEVICE)
    out, gained, squares = experts(x, norm, layer, padding, first_tiles(case), next_norm=norm)
    factors = HEADROOM.value * torch.rsqrt(squares.sum(1, keepdim=True) / case.hidden + norm.eps)
    assert error(gained * factors, rms_norm(out, norm)) < case.tolerance


def test_what_it_cannot_serve_is_refused():
    x, norm, layer, padding = SMALL.inputs(DEVICE)
    with pytest.raises(ValueError, match=f"1 to {MAX_ROWS}"):
        experts(x.repeat(MAX_ROWS + 1, 1), norm, layer, padding, first_tiles(SMALL))
    with pytest.raises(ValueError, match="no mixture"):
        experts(x, norm, layer._replace(shared=layer.routed), padding, first_tiles(SMALL))
    with pytest.raises(ValueError, match="no runs of 32"):
        experts(*replace(SMALL, width=48).inputs(DEVICE), first_tiles(SMALL))
