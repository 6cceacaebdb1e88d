"""A row's best experts, found among keys.

A key is a score's bits, made to sort as an unsigned integer, with the expert's number in place of
the lowest. So no two are equal, a tie goes to the lower number, and even a row of NaN, as padding
may be, chooses TOP different experts that exist.

Each warp holds all of a row's keys, in pieces, so that the search needs no barrier.
"""

import triton
import triton.language as tl

PIECE = tl.constexpr(128)


@triton.jit
def key_of(score: tl.tensor, expert: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """0, which is below every key, for an expert past the last."""
    LOW: tl.constexpr = (1 << SIZES.INDEX_BITS) - 1
    bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))
    ordered = (bits ^ (bits >> 31 | -0x80000000)).to(tl.uint32, bitcast=True)
    key = (tl.maximum(ordered, LOW + 1) | LOW) - expert.to(tl.uint32)
    return tl.where(expert < SIZES.EXPERTS, key, 0)


@triton.jit
def expert_of(key: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    LOW: tl.constexpr = (1 << SIZES.INDEX_BITS) - 1
    return LOW - (key & LOW).to(tl.int32)


@triton.jit
def score_of(key: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    ordered = (key >> SIZES.INDEX_BITS << SIZES.INDEX_BITS).to(tl.int32, bitcast=True)
    return (ordered ^ (~ordered >> 31 | -0x80000000)).to(tl.float32, bitcast=True)


@triton.jit
def piece_of_experts(first: tl.constexpr, WARPS: tl.constexpr) -> tl.tensor:
    return first + tl.arange(0, PIECE)[None, :] + tl.zeros([WARPS, 1], tl.int32)


@triton.jit
def load_keys(
    keys: tl.tensor, SIZES: tl.constexpr, WARPS: tl.constexpr, CACHE: tl.constexpr
) -> tl.tuple:
    """Before its wait a kernel must pass the L1 by. Many warps that do so queue for the L2."""
    EXPERTS: tl.constexpr = SIZES.EXPERTS
    pieces: tl.tuple = ()
    for first in tl.static_range(0, EXPERTS, PIECE):
        expert = piece_of_experts(first, WARPS)
        piece = tl.load(keys + expert, expert < SIZES.EXPERTS, 0, cache_modifier=CACHE)
        pieces = pieces + (piece.to(tl.uint32, bitcast=True),)  # noqa: RUF005 (for Triton 3.4)
    return pieces


@triton.jit
def _next_below(pieces: tl.tuple, key: tl.tensor) -> tl.tensor:
    """Less `key`, the keys below it wrap around to be the largest. Below 0 comes the best."""
    wrapped = pieces[0] - key[:, None]
    for index in tl.static_range(1, len(pieces)):
        wrapped = tl.maximum(wrapped, pieces[index] - key[:, None])
    return tl.max(wrapped, 1) + key


@triton.jit
def expert_in(slot: tl.tensor, pieces: tl.tuple, SIZES: tl.constexpr) -> tl.tensor:
    """Slot 0 has the best."""
    key = tl.zeros([pieces[0].shape[0]], tl.uint32)
    for _ in range(slot + 1):
        key = _next_below(pieces, key)
    return expert_of(tl.max(key, 0), SIZES)


@triton.jit
def choose(pieces: tl.tuple, SIZES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The expert in each slot, and its share. Lanes past TOP repeat the last, with no share."""
    TOP: tl.constexpr = SIZES.TOP
    LANES: tl.constexpr = SIZES.TOP_LANES
    slot = tl.arange(0, LANES)
    key = tl.zeros([pieces[0].shape[0]], tl.uint32)
    found = tl.zeros([pieces[0].shape[0], LANES], tl.uint32)
    for index in tl.static_range(TOP):
        key = _next_below(pieces, key)
        found = tl.where(slot[None, :] >= index, key[:, None], found)
    keys = tl.max(found, 0)
    scores = score_of(keys, SIZES)
    shares = tl.where(slot < TOP, tl.exp(scores - tl.max(scores, 0)), 0.0)
    return expert_of(keys, SIZES), shares / tl.sum(shares, 0)
