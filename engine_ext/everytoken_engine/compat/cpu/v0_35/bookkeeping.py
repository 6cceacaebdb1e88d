"""The model runner's bookkeeping for a step, which vLLM has only in C++ and Triton.

vLLM passes the arguments by position. A step has one row for each request, and `requests` gives
each row's place in the runner's tables. Row i's tokens lie between `starts[i]` and `starts[i + 1]`.
The runner takes no drafts, so a row samples one token at most.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor


class _Row(NamedTuple):
    request: int
    tokens: slice  # its new tokens in the step
    positions: slice  # the same tokens in its own sequence


def _rows(requests: Tensor, starts: Tensor, computed: Tensor) -> Iterator[_Row]:
    edges = starts.tolist()
    for request, first, end in zip(requests.tolist(), edges, edges[1:], strict=False):
        done = int(computed[request])
        yield _Row(request, tokens=slice(first, end), positions=slice(done, done + end - first))


def copy_prompt_tokens(
    input_ids: Tensor,
    _lookahead_for_drafts: Tensor,
    requests: Tensor,
    starts: Tensor,
    all_token_ids: Tensor,
    prompt_lengths: Tensor,
    computed: Tensor,
) -> None:
    for row in _rows(requests, starts, computed):
        if row.positions.start < prompt_lengths[row.request]:
            input_ids[row.tokens] = all_token_ids[row.request, row.positions]


def copy_sampled_tokens(
    input_ids: Tensor,
    requests: Tensor,
    last_sampled: Tensor,  # (all requests, 1)
    starts: Tensor,
    lengths: Tensor,
    prompt_lengths: Tensor,
    *_drafts: object,
) -> Tensor:
    """Return the place of each row's last token, whose logits are sampled."""
    last = starts[1 : len(requests) + 1].long() - 1
    decoding = lengths[: len(requests)] > prompt_lengths[requests]
    input_ids[last[decoding]] = last_sampled[requests[decoding], 0].to(input_ids.dtype)
    return last


def fill_positions(
    requests: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    lengths.zero_()
    for index, row in enumerate(_rows(requests, starts, computed)):
        positions[row.tokens] = torch.arange(row.positions.start, row.positions.stop)
        lengths[index] = row.positions.stop


def fill_rotary_positions(
    positions: Tensor,  # (axes, tokens)
    prompt_positions: Tensor,  # (all requests * axes, longest sequence)
    shifts: Tensor,  # how far a prompt's images have moved the positions after it
    requests: Tensor,
    starts: Tensor,
    prompt_lengths: Tensor,
    computed: Tensor,
) -> None:
    by_request = prompt_positions.unflatten(0, (-1, len(positions)))
    for row in _rows(requests, starts, computed):
        if row.positions.start < prompt_lengths[row.request]:
            positions[:, row.tokens] = by_request[row.request, :, row.positions]
        else:
            plain = torch.arange(row.positions.start, row.positions.stop)
            positions[:, row.tokens] = plain + shifts[row.request]


def gather_block_table(
    table: Tensor, out: Tensor, requests: Tensor, block_counts: Tensor, _padded_rows: int
) -> None:
    """`out` comes zeroed. Past its count, a request's row holds an earlier request's blocks."""
    for index, request in enumerate(requests.tolist()):
        count = int(block_counts[request])
        out[index, :count] = table[request, :count]


def fill_slots(
    table: Tensor,
    slots: Tensor,
    requests: Tensor,
    starts: Tensor,
    positions: Tensor,
    page: int,
    has_slots: bool,
    padding: int,
) -> None:
    slots.fill_(padding)
    if has_slots:
        owners = requests.repeat_interleave(starts[: len(requests) + 1].diff())
        own = positions[: len(owners)]
        slots[: len(owners)] = table[owners, own // page].long() * page + own % page


def record_step(
    requests: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    token_counts: Tensor | None,  # (all requests, vocabulary), for the penalties
    sampled: Tensor,  # (rows, 1)
    sampled_counts: Tensor,  # 0 in the middle of a prompt
    _rejected_drafts: Tensor,
    starts: Tensor,
    all_token_ids: Tensor,
    total_lengths: Tensor,
) -> None:
    for index, row in enumerate(_rows(requests, starts, computed)):
        computed[row.request] = row.positions.stop
        if sampled_counts[index]:
            token = int(sampled[index, 0])
            last_sampled[row.request] = token
            all_token_ids[row.request, total_lengths[row.request]] = token
            total_lengths[row.request] += 1
            if token_counts is not None:
                token_counts[row.request, token] += 1


def next_prompt_tokens(
    count: int, starts: Tensor, requests: Tensor, computed: Tensor, all_token_ids: Tensor
) -> Tensor:
    """The token after each of the step's, whose logprob a prompt reports."""
    following = torch.zeros(count, dtype=torch.int64)
    for row in _rows(requests, starts, computed):
        known = all_token_ids[row.request, row.positions.start + 1 : row.positions.stop + 1]
        following[row.tokens][: len(known)] = known
    return following
