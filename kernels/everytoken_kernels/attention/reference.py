"""Paged attention in plain PyTorch: the definition that the Triton kernels are checked against."""

import torch

_QUERY_ROWS = 512  # bounds the score matrix, which is (heads, rows, keys) in fp32


def paged_attention(
    query: torch.Tensor,  # (tokens, heads, head): the rows' new tokens, end to end
    k_cache: torch.Tensor,  # (blocks, page, kv_heads, head), any strides
    v_cache: torch.Tensor,
    block_ids: torch.Tensor,  # (rows, pages)
    query_starts: torch.Tensor,  # (rows + 1,): where each row begins in `query`
    lengths: torch.Tensor,  # (rows,): cached tokens, the new ones included; 0 for padding
    scale: float,
) -> torch.Tensor:
    """Attend each new token to itself and all before it. Returns fp32, 0 for padding."""
    page, kv_heads, head = k_cache.shape[1:]
    out = torch.zeros(query.shape, dtype=torch.float32, device=query.device)
    starts = query_starts.tolist()
    for row, length in enumerate(lengths.tolist()):
        if length == 0:
            continue
        pages = block_ids[row, : -(-length // page)].long()
        keys = k_cache[pages].flatten(0, 1)[:length].float()
        values = v_cache[pages].flatten(0, 1)[:length].float()
        key_positions = torch.arange(length, device=query.device)
        for first in range(starts[row], starts[row + 1], _QUERY_ROWS):
            last = min(first + _QUERY_ROWS, starts[row + 1])
            grouped = query[first:last].float().view(last - first, kv_heads, -1, head)
            scores = torch.einsum("qhgd,khd->hgqk", grouped * scale, keys)
            positions = torch.arange(first, last, device=query.device) + length - starts[row + 1]
            scores.masked_fill_(key_positions > positions[:, None], float("-inf"))
            mixed = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), values)
            out[first:last] = mixed.flatten(1, 2)
    return out
