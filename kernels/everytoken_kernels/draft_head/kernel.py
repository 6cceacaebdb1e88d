"""Logits whose largest is exact, from an INT8 copy of the head and a few of its real rows.

A token's score in the copy is off by at most its row's error times the input's length, by
Cauchy and Schwarz. So only the tokens whose ranges reach above every other's floor can lead, and
those are scored again. The rest keep their rough scores, which lie below the leader's.

vLLM can load new weights at any time, by several ways. So each call also rounds a few rows afresh,
and the copy has caught up after TURNS calls.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from everytoken_kernels.card import Settings, family, overlap
from everytoken_kernels.linear.kernel import linear, new_arrivals
from everytoken_kernels.primitives import await_previous, release_next, round_to_int8

TURNS = 256
_BLOCK = tl.constexpr(1024)  # tokens to a program
_AT_ONCE = tl.constexpr(_BLOCK.value // TURNS)  # rows that a program rounds
_SUM_ERROR = tl.constexpr(2.0**-10)  # of the INT8 product, over its operands' lengths


class Rough(NamedTuple):
    values: torch.Tensor  # (tokens, hidden) int8
    scales: torch.Tensor  # (tokens,)
    errors: torch.Tensor  # (tokens,): how far a score can be off, for an input of length 1
    turns: torch.Tensor  # for each block, which of its rows are rounded next
    arrivals: torch.Tensor


@triton.jit
def _round_rows(
    weight: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    errors: tl.tensor,
    first: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, column = first + tl.arange(0, ROWS), tl.arange(0, BLOCK_K)[None, :]
    at, real = token[:, None].to(tl.int64) * K + column, (token[:, None] < N) & (column < K)
    w = tl.load(weight + at, real, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(w), 1), 1e-30) / 127
    rounded = round_to_int8(w * (1 / scale)[:, None])
    lost = w - rounded.to(tl.float32) * scale[:, None]
    error = tl.sqrt(tl.sum(lost * lost, 1)) + _SUM_ERROR * tl.sqrt(tl.sum(w * w, 1))
    await_previous(OVERLAP)
    tl.store(values + at, rounded, real)
    tl.store(scales + token, scale, token < N)
    tl.store(errors + token, error, token < N)


@triton.jit
def _round_head(
    weight: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    errors: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    _round_rows(weight, values, scales, errors, tl.program_id(0) * ROWS, N, K, BLOCK_K, ROWS, False)


@triton.jit
def _ranges(
    x: tl.tensor,
    logits: tl.tensor,
    errors: tl.tensor,
    token: tl.tensor,
    N: tl.constexpr,
    ROUNDING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The least and the most that each token's real logit can be, rounded as logits are."""
    score = tl.load(logits + token, token < N, 0.0).to(tl.float32)
    reach = tl.load(errors + token, token < N, 0.0) * tl.sqrt(tl.sum(x * x))
    reach = 1.02 * (reach + ROUNDING * tl.abs(score))
    score = tl.where(token < N, score, float("-inf"))
    return score - reach, score + reach


@triton.jit
def _find_floors(
    x: tl.tensor,
    weight: tl.tensor,
    logits: tl.tensor,
    floors: tl.tensor,  # (rows, blocks)
    values: tl.tensor,
    scales: tl.tensor,
    errors: tl.tensor,
    turns: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ROUNDING: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    block, row = tl.program_id(0), tl.program_id(1) - 1
    release_next(OVERLAP)
    if row < 0:
        turn = tl.load(turns + block)
        first = block * _BLOCK + turn
        _round_rows(weight, values, scales, errors, first, N, K, BLOCK_K, _AT_ONCE, OVERLAP)
        tl.debug_barrier()
        tl.store(turns + block, (turn + _AT_ONCE) % _BLOCK)
    else:
        column, token = tl.arange(0, BLOCK_K), block * _BLOCK + tl.arange(0, _BLOCK)
        await_previous(OVERLAP)
        own = tl.load(x + row * K + column, column < K, 0.0).to(tl.float32)
        least, _ = _ranges(own, logits + row * N, errors, token, N, ROUNDING)
        tl.store(floors + row * tl.num_programs(0) + block, tl.max(least))


@triton.jit
def _score_leaders(
    x: tl.tensor,
    weight: tl.tensor,
    logits: tl.tensor,
    floors: tl.tensor,
    errors: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCKS: tl.constexpr,
    ROUNDING: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    block, row, blocks = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    column, token = tl.arange(0, BLOCK_K), block * _BLOCK + tl.arange(0, _BLOCK)
    others = tl.arange(0, BLOCKS)
    logits += row * N
    await_previous(OVERLAP)
    own = tl.load(x + row * K + column, column < K, 0.0).to(tl.float32)
    highest = tl.load(floors + row * blocks + others, others < blocks, float("-inf"))
    _, most = _ranges(own, logits, errors, token, N, ROUNDING)
    leaders = tl.where(most > tl.max(highest), token, N)
    leader = tl.min(leaders)
    while leader < N:
        w = tl.load(weight + leader.to(tl.int64) * K + column, column < K, 0.0)
        tl.store(logits + leader, tl.sum(w.to(tl.float32) * own).to(logits.dtype.element_ty))
        leader = tl.min(tl.where(leaders > leader, leaders, N))


def _sizes(weight: torch.Tensor) -> dict[str, int]:
    if weight.element_size() != 2 or not weight.is_contiguous():
        raise ValueError(f"a head of {weight.dtype} by {weight.stride()} is not plain 16 bits")
    n, k = weight.shape
    return {"N": n, "K": k, "BLOCK_K": triton.next_power_of_2(k)}


def rough_copy(weight: torch.Tensor) -> Rough:
    n, rows = len(weight), 512 if family() == "interpreter" else _AT_ONCE.value
    rough = Rough(
        values=torch.empty_like(weight, dtype=torch.int8),
        scales=weight.new_empty(n, dtype=torch.float32),
        errors=weight.new_empty(n, dtype=torch.float32),
        turns=weight.new_zeros(triton.cdiv(n, _BLOCK.value), dtype=torch.int32),
        arrivals=new_arrivals(weight.device),
    )
    _round_head[(triton.cdiv(n, rows),)](
        weight=weight,
        values=rough.values,
        scales=rough.scales,
        errors=rough.errors,
        ROWS=rows,
        **_sizes(weight),
    )
    return rough


def draft_head(
    x: torch.Tensor,  # (rows, hidden), as many as `settings` of the INT8 product take
    weight: torch.Tensor,  # (tokens, hidden)
    rough: Rough,
    settings: Settings,
) -> torch.Tensor:
    """Each row's largest logits are the real ones. The others are within about 1%."""
    if rough.values.shape != weight.shape:
        raise ValueError(f"a copy of {rough.values.shape} is not of a head of {weight.shape}")
    rows, blocks = len(x), len(rough.turns)
    (logits,) = linear(x, rough.values, settings, arrivals=rough.arrivals, scales=rough.scales)
    shared = {
        "x": x,
        "weight": weight,
        "logits": logits,
        "floors": x.new_empty((rows, blocks), dtype=torch.float32),
        "errors": rough.errors,
        "ROUNDING": torch.finfo(x.dtype).eps,
        **_sizes(weight),
        **overlap(),
    }
    _find_floors[blocks, 1 + rows](
        values=rough.values, scales=rough.scales, turns=rough.turns, **shared
    )
    _score_leaders[blocks, rows](BLOCKS=triton.next_power_of_2(blocks), **shared)
    return logits
