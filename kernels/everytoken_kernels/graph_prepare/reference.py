"""What graph-prepare writes, in plain PyTorch."""

import torch


def kv_offsets(block_ids: torch.Tensor) -> torch.Tensor:
    """(rows, pages) block ids to (rows, 2, pages) half-block offsets of K and V; -1 gives 0."""
    offsets = torch.stack([2 * block_ids, 2 * block_ids + 1], dim=1)
    return offsets.masked_fill(block_ids[:, None] < 0, 0)


def multi_token_lengths(prefix: torch.Tensor, q_len: torch.Tensor) -> torch.Tensor:
    return prefix + q_len


def page_starts(lengths: torch.Tensor, page: int) -> torch.Tensor:
    """The running total of each row's pages, from 0: (rows + 1,)."""
    totals = ((lengths + page - 1) // page).cumsum(0)
    return torch.cat([totals.new_zeros(1), totals]).to(lengths.dtype)
