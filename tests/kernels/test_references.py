"""Every kernel, in every setting that this card may choose, against its PyTorch reference."""

from unittest import mock

import pytest
import torch

from everytoken_kernels.cache_layout import ORDERS, empty_in_order
from everytoken_kernels.case import error
from everytoken_kernels.int8_cache.reference import split
from everytoken_kernels.linear.cases import LinearCase
from tests.kernels import shapes

CASES = shapes.full() if shapes.ON_CARD else shapes.small()


@pytest.mark.parametrize("case", CASES, ids=shapes.name)
def test_kernel_matches_its_reference(case):
    check = case.checker(shapes.DEVICE)
    for settings in case.candidates():
        assert check(settings) < case.tolerance, settings


def test_error_is_the_worst_row_and_nan_never_passes():
    expected = torch.ones(1000, 4)
    result = expected.clone()
    result[7] = 1.5
    assert error(result, expected) == pytest.approx(0.5)
    result[3, 0] = float("nan")
    assert error(result, expected) == error(expected[1:], expected) == float("inf")


def test_a_candidate_that_writes_nothing_inherits_no_answer():
    case = LinearCase(rows=1, n=48, k=80, dtype=shapes.DTYPE)
    check, settings = case.checker(shapes.DEVICE), case.candidates()[0]
    assert check(settings) < case.tolerance
    with mock.patch("everytoken_kernels.linear.launches.vector_product", mock.MagicMock()):
        assert check(settings) == float("inf")


@pytest.mark.parametrize("order", ORDERS)
def test_an_int8_cache_fills_its_own_room_and_no_other(order):
    cache = empty_in_order(torch.empty(3, 2, 16, 2, 68, dtype=torch.int8), order)
    pool = torch.empty(0, dtype=torch.int8).set_(cache.untyped_storage()).zero_()
    values, scales = split(cache[1:2])
    values.fill_(-1)
    scales.view(torch.int32).fill_(-1)
    assert (cache[1] == -1).all()
    assert pool.count_nonzero() == cache[1].numel()
