import pytest
import torch

from everytoken_kernels.graph_prepare import reference
from everytoken_kernels.graph_prepare.kernel import (
    prepare_decode,
    prepare_multi_token,
    prepare_prefill,
)
from tests.kernels.shapes import DEVICE

STALE = -7


def ints(values):
    return torch.as_tensor(values, dtype=torch.int32, device=DEVICE)


def buffers(rows, pages):
    return {
        "kv_offsets": ints(torch.full((rows, 2, pages), STALE)),
        "lengths_out": ints([STALE] * rows),
    }


def test_decode_copies_lengths_and_leaves_spare_room_alone():
    out = buffers(3, 3)
    prepare_decode(ints([[3, 0], [5, -1]]), ints([900, 17]), **out)
    assert out["lengths_out"].tolist() == [900, 17, STALE]
    assert out["kv_offsets"][:2, :, :2].tolist() == [[[6, 0], [7, 1]], [[10, 0], [11, 0]]]
    assert (out["kv_offsets"][2] == STALE).all() and (out["kv_offsets"][..., 2] == STALE).all()


@pytest.mark.parametrize(
    ("q_len", "lengths"), [([5, 5, 0, 0], [105, 205, 0, 0]), ([1, 4, 2, 0], [101, 204, 2, 0])]
)
def test_several_tokens_reads_q_len_for_each_row(q_len, lengths):
    out, prefix = buffers(4, 1), ints([100, 200, 0, 0])
    prepare_multi_token(ints([[1], [2], [-1], [-1]]), prefix, ints(q_len), **out)
    assert out["lengths_out"].tolist() == lengths
    assert reference.multi_token_lengths(prefix, ints(q_len)).tolist() == lengths
    assert out["kv_offsets"].flatten().tolist() == [2, 3, 4, 5, 0, 0, 0, 0]


@pytest.mark.parametrize("q_len", [[5], [5] * 5, [[5] * 4], 5])
def test_a_q_len_of_the_wrong_size_is_refused(q_len):
    out = buffers(4, 1)
    with pytest.raises(ValueError, match="q_len needs one value for each of 4 rows"):
        prepare_multi_token(ints([[1]] * 4), ints([9] * 4), ints(q_len), **out)
    assert (out["lengths_out"] == STALE).all()


def test_prefill_adds_the_prefix_and_counts_pages():
    out, starts = buffers(4, 2), ints([STALE] * 5)
    new, prefix = ints([784, 1, 0, 1]), ints([0, 784, 0, 0])
    prepare_prefill(ints([[1, 2]] * 4), new, prefix, 784, page_starts=starts, **out)
    assert out["lengths_out"].tolist() == [784, 785, 0, 1]
    assert starts.tolist() == [0, 1, 3, 3, 4]


@pytest.mark.parametrize(("rows", "pages"), [(260, 3), (2, 700)])
def test_tables_beyond_one_tile_match_the_reference(rows, pages):
    block_ids = ints(torch.randint(-1, 50, (rows, pages + 5)))[:, :pages]
    new, prefix = ints(torch.randint(0, 99, (2, rows)))
    out, starts = buffers(rows, pages), ints([STALE] * (rows + 1))
    prepare_prefill(block_ids, new, prefix, 16, page_starts=starts, **out)
    assert torch.equal(out["kv_offsets"], reference.kv_offsets(block_ids))
    assert torch.equal(starts, reference.page_starts(new + prefix, 16))


@pytest.mark.parametrize("room", [(1, 2), (2, 1)])
def test_small_buffers_are_refused(room):
    with pytest.raises(ValueError, match="needs"):
        prepare_decode(ints([[1, 2], [3, 4]]), ints([1, 1]), **buffers(*room))
