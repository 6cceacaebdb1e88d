"""Attention's cases and candidate settings."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from everytoken_kernels.attention.batch import Batch
from everytoken_kernels.attention.decode import decode_attention
from everytoken_kernels.attention.prefill import HOPPER_PORTABLE, prefill_attention
from everytoken_kernels.attention.reference import paged_attention
from everytoken_kernels.card import Settings, family, has_gluon, processors
from everytoken_kernels.case import Case, Outputs
from everytoken_kernels.graph_prepare.kernel import prepare_decode
from everytoken_kernels.int8_cache.reference import as_cache, dequantise

_LEAST_COPIED_PAGE = 256  # the copy engine takes a tile that crosses a page in small pieces
_AMD_MATRIX = {"waves_per_eu": 1, "matrix_instr_nonkdim": 16, "kpack": 2}


class Inputs(NamedTuple):
    query: torch.Tensor
    cache: torch.Tensor
    out: torch.Tensor
    gate: torch.Tensor | None
    block_ids: torch.Tensor
    batch: Batch


@dataclass(frozen=True, kw_only=True)
class AttentionCase(Case):
    heads: int
    kv_heads: int
    head: int
    page: int
    rows: tuple[tuple[int, int], ...]  # each row's new tokens, and its length with them
    gated: bool = False
    int8: bool = False
    order: str | None = None  # of `cache_layout.ORDERS`, or else contiguous

    @property
    def scale(self) -> float:
        return float(self.head**-0.5)

    def inputs(self, device: str) -> Inputs:
        """Pages are shuffled, and the output and all unused cache hold NaN."""
        new, lengths = zip(*self.rows, strict=True)
        pages = [-(-length // self.page) for length in lengths]
        cache = self.random(device, sum(pages) + 1, 2, self.page, self.kv_heads, self.head)
        cache[0] = float("nan")
        block_ids = torch.full((len(pages), max(pages) + 1), -1, dtype=torch.int32)
        shuffled = (torch.randperm(sum(pages)) + 1).split(pages)
        for row, (ids, length) in enumerate(zip(shuffled, lengths, strict=True)):
            block_ids[row, : len(ids)] = ids
            if length % self.page:
                cache[int(ids[-1]), :, length % self.page :] = float("nan")
        cache = as_cache(cache, self.int8, self.order)
        block_ids = block_ids.to(device)
        batch = Batch(
            block_ids.new_empty((len(pages), 2, block_ids.shape[1])),
            block_ids.new_empty(len(pages)),
            block_ids.new_tensor([0, *itertools.accumulate(new)]),
            first_prefill=next((row for row, count in enumerate(new) if count > 1), len(new)),
            longest=max(lengths),
        )
        given = block_ids.new_tensor(lengths)
        prepare_decode(block_ids, given, kv_offsets=batch.kv_offsets, lengths_out=batch.lengths)
        query = self.random(device, sum(new), self.heads, self.head, scale=2.0)
        gate = None
        if self.gated:
            gate = self.random(device, sum(new), self.heads, 2, self.head)[:, :, 1]
        return Inputs(query, cache, torch.full_like(query, float("nan")), gate, block_ids, batch)

    def expect(self, inputs: Inputs) -> Outputs:
        lengths = torch.tensor([length for _, length in self.rows])
        keys, values = dequantise(inputs.cache).unbind(1)
        starts = inputs.batch.query_starts
        out = paged_attention(
            inputs.query, keys, values, inputs.block_ids, starts, lengths, self.scale
        )
        return (out if inputs.gate is None else out * inputs.gate.float().sigmoid(),)

    def bytes_read(self) -> int:
        each = self.head + 4 if self.int8 else 2 * self.head
        return 2 * sum(length for _, length in self.rows) * self.kv_heads * each

    def operations(self) -> int:
        pairs = sum(new * (length - new) + new * (new + 1) // 2 for new, length in self.rows)
        return 4 * pairs * self.heads * self.head


@dataclass(frozen=True, kw_only=True)
class PrefillCase(AttentionCase):
    graphed = False

    def candidates(self) -> list[Settings]:
        def tile(rows: int, keys: int, warps: int, stages: int) -> dict[str, int]:
            shape = {"BLOCK_M": rows, "BLOCK_N": keys}
            return {**shape, "num_warps": warps, "num_stages": stages}

        if family() == "hopper":
            portable: list[Settings] = [HOPPER_PORTABLE]
            return [{"BLOCK_N": 64, "BUFFERS": 2}, *portable] if has_gluon() else portable
        if family() == "hip":
            tiles = [(64, 32, 4, 1), (128, 32, 4, 1), (128, 32, 8, 1), (64, 64, 4, 1)]
            return [tile(*each) | _AMD_MATRIX for each in tiles]
        return [tile(64, 32, 4, 2), tile(128, 64, 8, 2)]

    def run(self, inputs: Inputs, settings: Settings) -> Outputs:
        query, cache, out, gate, _, batch = inputs
        prefill_attention(query, cache, out, batch, self.scale, settings, gate)
        return (out,)


@dataclass(frozen=True, kw_only=True)
class DecodeCase(AttentionCase):
    most_new: int = 1

    def candidates(self) -> list[Settings]:
        is_alone = len(self.rows) == 1

        def tile(programs: int, keys: int, warps: int, stages: int) -> dict[str, int]:
            # A short row's program ends early, and smaller shares fill the gap that it leaves.
            programs *= 1 if is_alone else 4
            shape = {"programs": programs, "BLOCK_N": keys}
            return {**shape, "num_warps": warps, "num_stages": stages}

        if family() == "hopper" and self.int8:
            if is_alone:
                return [tile(264, 64, 4, 3)]
            coarse = tile(132, 64, 4, 3)
            return [coarse] if self.most_new > 1 else [tile(264, 64, 2, 3), coarse]
        if family() == "hopper":
            alone = tile(132, 64, 4, 5) | {"EARLY": 1} if self.most_new > 1 else tile(132, 32, 4, 7)
            portable = alone if is_alone else tile(132, 64, 4, 3)
            # For the 27B's one row the copy engine wins in a layer, but the server's step took 12.9
            # ms for 12.2. Its ring may leave the GEMVs too little L1. The mixtures' steps do gain.
            is_like_27b = is_alone and self.heads < 8 * self.kv_heads
            if not has_gluon() or self.page < _LEAST_COPIED_PAGE or is_like_27b:
                return [portable]
            keys, buffers = (32, 4) if is_alone else (64, 3)
            return [{"programs": processors(), "BLOCK_N": keys, "BUFFERS": buffers}, portable]
        if family() == "hip":
            tiles = [(320, 32, 4, 1), (160, 64, 4, 1), (320, 32, 2, 1), (512, 16, 2, 1)]
            return [tile(*each) | _AMD_MATRIX for each in tiles]
        if family() == "interpreter":  # where a program takes as long whatever its size
            return [tile(4, 64, 4, 1)]
        return [tile(216, 32, 4, 2), tile(108, 64, 4, 2)]

    def run(self, inputs: Inputs, settings: Settings) -> Outputs:
        query, cache, out, gate, _, batch = inputs
        mixed = any(not 0 < new <= self.most_new for new, _ in self.rows)
        decode_attention(query, cache, out, batch, self.scale, settings, gate, mixed, self.most_new)
        return (out,)
