"""Write a step's lengths and KV offsets into the buffers that a captured graph reads.

All tensors are int32. Outputs may have more rows than the batch; the rest are left as they are.
"""

import torch
import triton
import triton.language as tl

_BLOCK = 256


@triton.jit(
    do_not_specialize=["pages", "id_stride", "offset_stride", "page"],
    do_not_specialize_on_alignment=["block_ids", "first", "second"],
)
def _prepare(
    block_ids: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    kv_offsets: tl.tensor,
    lengths: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    id_stride: tl.tensor,
    offset_stride: tl.tensor,
    page: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    ids = tl.load(block_ids + row * id_stride + columns, columns < pages)
    k_offsets = kv_offsets + 2 * row * offset_stride + columns
    tl.store(k_offsets, tl.where(ids < 0, 0, 2 * ids), columns < pages)
    tl.store(k_offsets + offset_stride, tl.where(ids < 0, 0, 2 * ids + 1), columns < pages)
    if tl.program_id(1) == 0:
        length = tl.load(first + row)
        if second is not None:
            length += tl.load(second + row)
        tl.store(lengths + row, length)
        if page_starts is not None:
            totals = tl.zeros([BLOCK], tl.int32)
            for start in range(0, row + 1, BLOCK):
                above = start + tl.arange(0, BLOCK)
                tokens = tl.load(first + above, above <= row, 0)
                tokens += tl.load(second + above, above <= row, 0)
                totals += (tokens + page - 1) // page
            tl.store(page_starts + row + 1, tl.sum(totals))
            if row == 0:
                tl.store(page_starts, 0)


def prepare_decode(
    block_ids: torch.Tensor,
    lengths: torch.Tensor,
    *,
    kv_offsets: torch.Tensor,
    lengths_out: torch.Tensor,
) -> None:
    """The lengths are copied."""
    _launch(block_ids, {"lengths": lengths}, kv_offsets, lengths_out)


def prepare_multi_token(
    block_ids: torch.Tensor,
    prefix: torch.Tensor,
    q_len: torch.Tensor,
    *,
    kv_offsets: torch.Tensor,
    lengths_out: torch.Tensor,
) -> None:
    """Several tokens a step: each row's length is its own prefix plus its own `q_len`."""
    _launch(block_ids, {"prefix": prefix, "q_len": q_len}, kv_offsets, lengths_out)


def prepare_prefill(
    block_ids: torch.Tensor,
    input_lengths: torch.Tensor,
    prefix: torch.Tensor,
    page: int,
    *,
    kv_offsets: torch.Tensor,
    lengths_out: torch.Tensor,
    page_starts: torch.Tensor,
) -> None:
    """Lengths are input plus prefix. `page_starts` gets the running total of pages, from 0."""
    if page < 1:
        raise ValueError(f"a page holds at least one token, not {page}")
    _require_room("page_starts", page_starts, len(block_ids) + 1)
    if len(block_ids) == 0:
        page_starts[0] = 0
    terms = {"input_lengths": input_lengths, "prefix": prefix}
    if any(term.data_ptr() == lengths_out.data_ptr() != 0 for term in terms.values()):
        raise ValueError("lengths_out must not be an input: later rows read the earlier ones")
    _launch(block_ids, terms, kv_offsets, lengths_out, page_starts, page)


def _require_room(name: str, vector: torch.Tensor, count: int) -> None:
    if vector.dtype != torch.int32 or vector.dim() != 1 or not vector.is_contiguous():
        raise ValueError(f"{name} must be a contiguous int32 vector")
    if len(vector) < count:
        raise ValueError(f"{name} has room for {len(vector)} values and needs {count}")


def _launch(
    block_ids: torch.Tensor,
    terms: dict[str, torch.Tensor],
    kv_offsets: torch.Tensor,
    lengths_out: torch.Tensor,
    page_starts: torch.Tensor | None = None,
    page: int = 1,
) -> None:
    if block_ids.dtype != torch.int32 or block_ids.dim() != 2 or block_ids.stride(1) != 1:
        raise ValueError("block_ids must be an int32 matrix with contiguous rows")
    rows, pages = block_ids.shape
    for name, term in terms.items():
        if term.shape != (rows,):
            raise ValueError(f"{name} needs one value for each of {rows} rows, not {term.shape}")
        _require_room(name, term, rows)
    _require_room("lengths_out", lengths_out, rows)
    if kv_offsets.dtype != torch.int32 or kv_offsets.dim() != 3 or not kv_offsets.is_contiguous():
        raise ValueError("kv_offsets must be a contiguous int32 tensor of (rows, 2, pages)")
    if len(kv_offsets) < rows or kv_offsets.shape[1] != 2 or kv_offsets.shape[2] < pages:
        raise ValueError(f"kv_offsets is {kv_offsets.shape} and needs ({rows}, 2, {pages})")
    first, second, *_ = *terms.values(), None
    _prepare[rows, max(1, triton.cdiv(pages, _BLOCK))](
        block_ids=block_ids,
        first=first,
        second=second,
        kv_offsets=kv_offsets,
        lengths=lengths_out,
        page_starts=page_starts,
        pages=pages,
        id_stride=block_ids.stride(0),
        offset_stride=kv_offsets.stride(1),
        page=page,
        BLOCK=_BLOCK,
    )
