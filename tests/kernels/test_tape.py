"""A later layer's launches, played from the tape of the first."""

from dataclasses import replace

import pytest
import torch
from torch.utils._pytree import tree_leaves

from everytoken_kernels import tape
from everytoken_kernels.attention.cases import DecodeCase, PrefillCase
from everytoken_kernels.case import error
from everytoken_kernels.gdn.cases import GdnDecodeCase, GdnPrefillCase, GdnVerifyCase
from everytoken_kernels.norm.cases import GatedNormCase
from everytoken_kernels.norm.kernel import gated_norm_
from everytoken_kernels.norm.reference import Norm, gated_norm
from everytoken_kernels.rotary.cases import RotaryCase
from tests.kernels import shapes

HEADS = shapes.QWEN if shapes.ON_CARD else {"heads": 2, "kv_heads": 1, "head": 256, "page": 16}
GDN = {"key_heads": 1, "heads": 2, "size": 128 if shapes.ON_CARD else 32}
CASES = [
    PrefillCase(**HEADS, rows=((9, 20), (3, 3)), gated=True),
    PrefillCase(**HEADS, rows=((9, 20),), int8=True),
    DecodeCase(**HEADS, rows=((1, 20), (1, 7)), gated=True),
    RotaryCase(**HEADS, tokens=3, sections=shapes.SECTIONS),
    GdnPrefillCase(**GDN, rows=((1, True), (66, False)), checkpoints=True),
    GdnDecodeCase(**GDN, rows=((1, True), (1, True))),
    GdnVerifyCase(**GDN, rows=((3, True), (2, True)), drafts=2),
    GatedNormCase(tokens=3, heads=2, size=32),
]


@pytest.mark.parametrize("case", CASES, ids=shapes.name)
def test_other_tensors_of_the_same_shapes_get_their_own_results(case):
    case = replace(case, dtype=shapes.DTYPE)
    settings, tapes = case.candidates()[0], {}
    first, second = case.inputs(shapes.DEVICE), case.inputs(shapes.DEVICE)
    expected = case.expect(case.fresh(second))
    found = []

    @tape.taped
    def run(inputs):
        found.extend(case.run(inputs, settings))

    with tape.taping(tapes):
        run(first)
        [noted] = tapes.values()
        run(second)
    # What is no operand is scratch, which a play writes over.
    moved = {id(one): other for one, other in zip(*map(tree_leaves, (first, second)), strict=True)}
    results = [moved.get(id(each), each) for each in found]
    assert next(iter(tapes.values())) is noted, "it was noted again, and not played"
    assert max(error(*pair) for pair in zip(results, expected, strict=True)) < case.tolerance


_taped_norm = tape.taped(gated_norm_)


def _normed(x, gate, eps=1e-6):
    norm = Norm(torch.ones_like(x[0, 0]), eps)
    expected = gated_norm(x, gate.view(x.shape), norm)
    _taped_norm(x, gate, norm)
    return error(x, expected)


def _random(*shape):
    return torch.randn(shape, dtype=getattr(torch, shapes.DTYPE), device=shapes.DEVICE)


def test_a_call_that_differs_in_more_than_addresses_is_not_played():
    with tape.taping({}):
        both = _random(3, 2, 32)
        errors = [
            _normed(both, both.flatten(1)),  # one address stands for two arguments
            _normed(_random(3, 2, 32), _random(3, 64)),
            _normed(_random(3, 2, 32), _random(3, 64), eps=4.0),
            _normed(_random(5, 2, 32), _random(5, 64), eps=4.0),
            _normed(_random(5, 2, 32), _random(5, 80)[:, :64], eps=4.0),
            _normed(_random(5, 2, 32), _random(5, 80)[:, 1:65], eps=4.0),
        ]
    assert max(errors) < 0.02


def test_views_follow_their_own_operands_in_one_pool():
    @tape.taped
    def on_later_rows(x, gate, norm):
        gated_norm_(x[1:], gate[2:], norm)

    pool = _random(4, 5, 2, 32)
    norm, expected = Norm(torch.ones_like(pool[0, 0, 0]), 1e-6), pool.clone()
    with tape.taping({}):
        for x, gate in [(0, 1), (3, 2)]:
            expected[x, 1:4] = gated_norm(pool[x, 1:4], pool[gate, 2:], norm)
            on_later_rows(pool[x, :4], pool[gate].flatten(1), norm)
    assert error(pool, expected) < 0.02
