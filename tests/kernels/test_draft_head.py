"""A greedy draft must be the token that the whole head gives, whatever the copy loses."""

import pytest
import torch

from everytoken_kernels.draft_head.cases import DraftHeadCase
from everytoken_kernels.draft_head.kernel import TURNS, draft_head, rough_copy
from everytoken_kernels.linear.weights import dequantise
from tests.kernels.shapes import DEVICE, DTYPE, ON_CARD

N, K = (248320, 2048) if ON_CARD else (1500, 64)


def case_of(rows, n=N):
    return DraftHeadCase(rows=rows, n=n, k=K, dtype=DTYPE)


def logits_of(x, weight, rough=None):
    settings = case_of(len(x), len(weight)).candidates()[0]
    return draft_head(x, weight, rough or rough_copy(weight), settings)


def by_the_copy(x, weight):
    rough = rough_copy(weight)
    return x.float() @ dequantise(rough.values, rough.scales, slice(None)).T


@pytest.mark.parametrize("rows", [1, 4, 7, 64] if ON_CARD else [1, 7])
def test_near_ties_go_as_the_whole_head_has_them(rows):
    """Small integers make the real logits exact, so that no order of adding can change them."""
    misled = 0
    for _ in range(4):
        x = torch.randint(-2, 3, (rows, K), device=DEVICE).to(getattr(torch, DTYPE))
        weight = torch.randint(-3, 4, (N, K), device=DEVICE).to(x.dtype)
        x[:, 0], weight[:, 0] = 0, torch.randint(3, 600, (N,), device=DEVICE)
        real = (x.float() @ weight.float().T).to(x.dtype)
        logits = logits_of(x, weight)
        assert torch.equal(logits == logits.amax(1, True), real == real.amax(1, True))
        assert torch.equal(logits.amax(1), real.amax(1))
        misled += int((by_the_copy(x, weight).argmax(1) != real.argmax(1)).sum())
    assert misled, "the copy alone would have passed"


def test_an_error_that_lies_along_the_input_is_within_reach():
    """The bound is tight there."""
    case = case_of(1)
    x, weight = case.random(DEVICE, 1, K).sign(), case.random(DEVICE, N, K, scale=1e-3)
    x[:, 0], weight[N - 1], weight[5] = 0, 0.49 * x[0], 0.47 * x[0]
    weight[N - 1, 0] = 127
    assert by_the_copy(x, weight).argmax() == 5 and logits_of(x, weight).argmax() == N - 1


def test_rows_of_padding_leave_the_others_alone():
    x, weight, rough = case_of(4).inputs(DEVICE)
    before = logits_of(x, weight, rough)
    x[1], x[2] = 0, float("nan")
    after = logits_of(x, weight, rough)
    assert torch.equal(after[[0, 3]], before[[0, 3]]) and not after[1].any()


def test_the_copy_follows_weights_that_are_loaded_later():
    case = case_of(1, n=N if ON_CARD else 200)
    x, weight, rough = case.inputs(DEVICE)
    weight.copy_(case.inputs(DEVICE).weight)
    for _ in range(TURNS):
        logits_of(x, weight, rough)
    fresh = rough_copy(weight)
    assert torch.equal(rough.values, fresh.values) and torch.equal(rough.scales, fresh.scales)
    assert torch.allclose(rough.errors, fresh.errors)
