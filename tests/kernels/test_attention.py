"""What the cases alone do not show: mixed steps, far addresses, graphs and bad layouts."""

from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from everytoken_kernels.attention import prefill as launcher
from everytoken_kernels.attention.cases import DecodeCase, PrefillCase
from everytoken_kernels.attention.decode_rows import AT_ONCE, locate
from everytoken_kernels.attention.prefill import prefill_attention
from everytoken_kernels.attention.splits import count_splits
from everytoken_kernels.case import error
from everytoken_kernels.graph_prepare.kernel import prepare_decode
from everytoken_kernels.int8_cache import kernel, reference
from tests.kernels.shapes import DEVICE, DTYPE, ON_CARD, QWEN

SHAPE = (QWEN if ON_CARD else {"heads": 4, "kv_heads": 2, "head": 64, "page": 48}) | {
    "dtype": DTYPE
}
PAGE = SHAPE["page"]
both_caches = pytest.mark.parametrize("int8", [False, True], ids=["plain", "int8"])


@both_caches
def test_prefill_and_decode_share_a_mixed_step(int8):
    rows = ((1, PAGE), (20, PAGE + 9), (1, 70), (2, 2))
    prefill, decode = (kind(**SHAPE, rows=rows, int8=int8) for kind in (PrefillCase, DecodeCase))
    inputs = prefill.inputs(DEVICE)
    query, cache, out, _, _, batch = inputs
    prefill_attention(query, cache, out, batch, prefill.scale, prefill.candidates()[0], None, True)
    assert out.isnan().all(2).all(1).nonzero().flatten().tolist() == [0, 21]
    decode.run(inputs, decode.candidates()[0])
    assert error(out, *prefill.expect(inputs)) < prefill.tolerance


def test_prefill_and_drafts_share_a_mixed_step():
    rows = ((4, PAGE + 2), (5, 30), (1, 70))
    prefill, decode = PrefillCase(**SHAPE, rows=rows), DecodeCase(**SHAPE, rows=rows, most_new=4)
    inputs = prefill.inputs(DEVICE)
    query, cache, out, _, _, batch = inputs
    decode.run(inputs, decode.candidates()[0])
    assert out.isnan().all(2).all(1).nonzero().flatten().tolist() == [4, 5, 6, 7, 8]
    decoded = out[:4].clone()
    prefill_attention(query, cache, out, batch, prefill.scale, prefill.candidates()[0], None, 4)
    assert torch.equal(out[:4], decoded)
    assert error(out, *prefill.expect(inputs)) < prefill.tolerance


@triton.jit
def _note_shares(lengths, found, rows, slots):
    slot, each = tl.program_id(0), tl.arange(0, AT_ONCE)
    row, own, _, _, length, share = locate((lengths, None, rows, slots, 64), each, slot, True, 1)
    tl.store(found + 2 * slot, row)
    tl.store(found + 2 * slot + 1, tl.minimum(length - (slot - own) * share, share))


@pytest.mark.parametrize("count", [2, 32, 131])
def test_a_long_row_among_short_ones_gets_its_share_of_the_programs(count):
    lengths, slots = torch.randint(0, 4, (count,), dtype=torch.int32, device=DEVICE) * 100, 33
    lengths[-2] = 30_000
    found = lengths.new_empty((slots + count - 1, 2))
    _note_shares[(len(found),)](lengths, found, count, slots)
    rows, keys = found[:, 0].long(), found[:, 1].clamp_min(0)
    assert torch.equal(torch.zeros_like(lengths).index_add(0, rows, keys), lengths)
    assert keys.max() < 1.1 * lengths.sum() / slots


@both_caches
@pytest.mark.parametrize(
    "rows",
    [
        ((1, 3), (1, 0)) * 65 + ((1, 400),),  # more rows than one pass counts
        ((1, 1300), (1, 3)),  # more splits than one pass merges
        ((4, 65),),  # only the last token reaches the last split
        ((8, 131), (0, 0)),
    ],
)
def test_keys_split_among_many_programs(rows, int8):
    shape = SHAPE | {"heads": 2, "kv_heads": 1, "most_new": rows[0][0]}
    case = DecodeCase(**shape, rows=rows, int8=int8)
    assert case.checker(DEVICE)({**case.candidates()[0], "programs": 42}) < case.tolerance


@both_caches
@pytest.mark.parametrize("splits", [2, 5])
def test_the_keys_of_prompts_are_split_too(monkeypatch, splits, int8):
    """Rows with every split, with a last one of a single key, with fewer, and with one."""
    monkeypatch.setattr(launcher, "count_splits", lambda **_: splits)
    rows = ((1, 300), (35, 639), (2, 130), (1, 129), (70, 200), (0, 0), (9, 9))
    case = PrefillCase(**SHAPE, rows=rows, gated=not int8, int8=int8)
    check = case.checker(DEVICE)
    assert max(map(check, case.candidates())) < case.tolerance


@pytest.mark.parametrize(
    ("programs", "keys", "splits"),
    [(4, 96_000, 32), (60, 13_595, 2), (128, 96_000, 1), (768, 21_562, 1), (4, 1000, 1)],
)
def test_keys_are_split_only_to_fill_the_card(programs, keys, splits):
    assert count_splits(programs=programs, keys=keys, split_bytes=1, processors=132) == splits


def test_many_decodes_beside_a_short_prompt_do_not_multiply_its_scratch():
    assert count_splits(programs=4, keys=96_000, split_bytes=16 << 20, processors=132) == 4


def far_cache(cache):
    """Room for these blocks beyond element 2^31. Memory that is never touched costs nothing."""
    skipped = 2**31 // cache[0].numel() + 1
    far = cache.new_empty((skipped + len(cache), *cache.shape[1:]))
    far[skipped:] = cache
    return far, skipped


@both_caches
@pytest.mark.parametrize(("kind", "new"), [(PrefillCase, 5), (DecodeCase, 1)])
def test_offsets_past_two_to_the_31(kind, new, int8):
    case = kind(**SHAPE, rows=((new, 2 * PAGE + 3),), int8=int8)
    inputs = case.inputs(DEVICE)
    (expected,) = case.expect(inputs)
    far, skipped = far_cache(inputs.cache)
    inputs.batch.kv_offsets[:, :, 1:] += 2 * skipped  # so one tile jumps from near to far
    first = inputs.block_ids[0, 0]
    far[first] = inputs.cache[first]
    for settings in case.candidates():
        assert error(*case.run(inputs._replace(cache=far), settings), expected) < case.tolerance


def test_a_write_past_two_to_the_31():
    plain = torch.randn(1, 2, PAGE, 2, 64, device=DEVICE)
    far, skipped = far_cache(reference.pack(plain))
    key, value = torch.randn(2, 1, 2, 64, device=DEVICE)
    kernel.write_cache(key, value, far, torch.tensor([skipped * PAGE + 3], device=DEVICE))
    plain[0, :, 3] = torch.cat([key, value])
    assert error(reference.dequantise(far[skipped:]), plain) < 0.02


@pytest.mark.parametrize("size", [1e-4, 1.0, 1e4])
def test_int8_values_of_any_size_keep_their_precision(size):
    case = DecodeCase(**SHAPE, rows=((1, 3 * PAGE),), int8=True)
    inputs = case.inputs(DEVICE)
    reference.split(inputs.cache)[1][:, 1] *= size
    assert error(*case.run(inputs, case.candidates()[0]), *case.expect(inputs)) < case.tolerance


@pytest.mark.gpu
@pytest.mark.skipif(not ON_CARD, reason="needs a card")
@both_caches
def test_one_captured_graph_serves_any_lengths(int8):
    case = DecodeCase(**SHAPE, rows=((1, 5000),) * 4, int8=int8)
    inputs, settings = case.inputs(DEVICE), case.candidates()[0]
    case.run(inputs, settings)
    graph, batch = torch.cuda.CUDAGraph(), inputs.batch
    with torch.cuda.graph(graph):
        case.run(inputs, settings)
    for lengths in ([1, 5000, 784, 0], [4999, 0, 0, 0], [65, 64, 63, 785]):
        given = batch.lengths.new_tensor(lengths)
        prepare_decode(
            inputs.block_ids, given, kv_offsets=batch.kv_offsets, lengths_out=batch.lengths
        )
        graph.replay()
        now = replace(case, rows=tuple((1, length) for length in lengths))
        assert error(inputs.out, *now.expect(inputs)) < case.tolerance


@pytest.mark.parametrize("change", [{"page": 24}, {"head": 96}, {"heads": 5}])
def test_an_unsupported_layout_is_refused(change):
    case = DecodeCase(**SHAPE | change, rows=((1, 9),))
    with pytest.raises(ValueError, match="unsupported"):
        case.run(case.inputs(DEVICE), case.candidates()[0])
