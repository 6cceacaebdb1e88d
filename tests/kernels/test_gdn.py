"""Gated DeltaNet's kernels hand their states to one another as vLLM's steps do."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from everytoken_kernels.case import error
from everytoken_kernels.gdn.cases import GdnDecodeCase, GdnPrefillCase, GdnVerifyCase
from everytoken_kernels.gdn.prefill import gdn_prefill
from everytoken_kernels.gdn.reference import gated_delta_net
from everytoken_kernels.gdn.verify import gdn_verify
from everytoken_kernels.norm.reference import gated_norm
from tests.kernels.shapes import DEVICE, DTYPE

SHAPE = {"key_heads": 1, "heads": 2, "size": 32, "drafts": 3, "dtype": DTYPE}


def indices(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def test_rejected_drafts_leave_no_trace():
    """After a prompt, steps that accept 2, 4, 1 and 3 tokens give what one long prefill would."""
    prompt, accepted = 5, [1, 2, 4, 1, 3]
    case = GdnPrefillCase(**SHAPE, rows=((prompt + sum(accepted[1:]), False), *[(0, None)] * 2))
    given = case.inputs(DEVICE)
    weights, state, slots = given.weights, given.state, indices([[2, 4, 1, 3]])
    home, fresh = slots[:, 0], indices([0])
    whole = gated_delta_net(
        *given.projections(), weights, case.fresh(given).state, home, given.starts, fresh
    )
    expected = gated_norm(whole, given.qkvz[:, -64:].view(whole.shape), given.norm)

    qkv, b, a = (each[:prompt] for each in given.projections())
    out, settings = given.out[:prompt], case.candidates()[0]
    gdn_prefill(qkv, b, a, weights, state, home, indices([0, prompt]), fresh, out, settings)
    done, settings = prompt, GdnVerifyCase(**SHAPE, rows=()).candidates()[0]
    for before, good in pairwise(accepted):
        qkvz, ba = (torch.cat([each[done : done + good], -each[: 4 - good]]) for each in given[:2])
        out = torch.empty_like(given.out[:4])
        rows = {"slots": slots, "starts": indices([0, 4]), "accepted": indices([before])}
        gdn_verify(
            qkvz,
            ba,
            weights,
            given.norm,
            state,
            **rows,
            readers=given.readers,
            out=out,
            settings=settings,
        )
        assert error(out[:good], expected[done : done + good]) < case.tolerance
        done += good


@pytest.mark.parametrize("kind", [GdnPrefillCase, GdnDecodeCase, GdnVerifyCase])
def test_padding_changes_no_state(kind):
    case = kind(**SHAPE, rows=((1, None), (1, None)))  # slots 0 and -1
    inputs = case.inputs(DEVICE)
    before = case.fresh(getattr(inputs, "plain", inputs).state)
    _, conv, memory, *_ = case.run(inputs, case.candidates()[0])
    assert torch.equal(conv, before.conv)
    assert torch.equal(memory, before.memory)


def test_accepted_drafts_may_be_counted_in_64_bits():
    case = GdnVerifyCase(**SHAPE, rows=((4, True),) * 3)
    inputs = case.inputs(DEVICE)
    wide = case.fresh(inputs)._replace(accepted=inputs.accepted.long())
    settings = case.candidates()[0]
    for ours, expected in zip(case.run(wide, settings), case.run(inputs, settings), strict=True):
        assert torch.equal(ours, expected)


def test_a_state_without_room_for_the_drafts_is_refused():
    case = GdnVerifyCase(**SHAPE, rows=((4, True),))
    inputs, short = case.inputs(DEVICE), replace(case, drafts=2).inputs(DEVICE)
    inputs = inputs._replace(plain=inputs.plain._replace(state=short.plain.state))
    with pytest.raises(ValueError, match="no room for 4 tokens"):
        case.run(inputs, case.candidates()[0])
