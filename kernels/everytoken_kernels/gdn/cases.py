"""Gated DeltaNet's cases and candidate settings."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from everytoken_kernels.card import Settings, family
from everytoken_kernels.case import Case, Outputs
from everytoken_kernels.gdn.decode import gdn_decode
from everytoken_kernels.gdn.prefill import gdn_prefill
from everytoken_kernels.gdn.reference import TAPS, State, Weights, gated_delta_net
from everytoken_kernels.norm.reference import Norm, gated_norm


class Inputs(NamedTuple):
    qkvz: torch.Tensor
    ba: torch.Tensor
    weights: Weights
    norm: Norm
    state: State
    slots: torch.Tensor
    starts: torch.Tensor
    resumes: torch.Tensor
    readers: torch.Tensor
    out: torch.Tensor

    def projections(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        b, a = self.ba.chunk(2, dim=1)
        return self.qkvz[:, : self.state.conv.shape[2]], b, a


@dataclass(frozen=True, kw_only=True)
class GdnCase(Case):
    key_heads: int
    heads: int
    size: int
    # Each row's tokens, and whether it resumes a state. None is a padding row, of slot -1.
    rows: tuple[tuple[int, bool | None], ...]
    state_dtype: str = "float32"
    drafts: int = 0  # each lengthens the convolution's state by one input
    channels_first: bool = False  # that state's order in memory

    def inputs(self, device: str) -> Inputs:
        """Slots are shuffled and spaced out. Those of rows that start afresh hold NaN."""
        counts, resumes = zip(*self.rows, strict=True)
        tokens, rows, heads = sum(counts), len(counts), self.heads
        channels = (2 * self.key_heads + heads) * self.size
        memory = self.random(device, rows + 1, 2, heads, self.size, self.size, scale=0.1)
        history = self.random(device, rows + 1, 2, TAPS - 1 + self.drafts, channels)
        if self.channels_first:
            history = history.mT.contiguous().mT
        state = State(history[:, 0], memory.to(getattr(torch, self.state_dtype))[:, 0])
        slots = torch.randperm(rows + 1)[:rows].tolist()
        for row, resumed in enumerate(resumes):
            if resumed is None:
                slots[row] = -1
            elif not resumed:
                state.conv[slots[row], : TAPS - 1] = state.memory[slots[row]] = float("nan")
        # From heads that remember for thousands of tokens to heads that forget at once.
        a_log = torch.linspace(-7, 2, heads).to(device=device, dtype=memory.dtype)
        conv = self.random(device, channels, TAPS, scale=0.5)
        return Inputs(
            self.random(device, tokens, channels + heads * self.size),
            self.random(device, tokens, 2 * heads),
            Weights(conv, a_log, self.random(device, heads)),
            Norm(self.random(device, self.size), 1e-6),
            state,
            torch.tensor(slots, dtype=torch.int32).to(device),
            torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32).to(device),
            torch.tensor([bool(resumed) for resumed in resumes]).to(device),
            torch.zeros((rows, self.key_heads), dtype=torch.int32, device=device),
            memory.new_full((tokens, heads, self.size), float("nan")),
        )

    def expect(self, inputs: Inputs) -> Outputs:
        _, _, weights, _, state, slots, starts, resumes, _, _ = inputs
        out = gated_delta_net(*inputs.projections(), weights, state, slots, starts, resumes)
        return out, *state

    def bytes_read(self) -> int:
        tokens = sum(count for count, _ in self.rows)
        channels = (2 * self.key_heads + self.heads) * self.size
        return 2 * tokens * channels + 4 * len(self.rows) * self.heads * self.size**2


@dataclass(frozen=True, kw_only=True)
class GdnPrefillCase(GdnCase):
    graphed = False

    def candidates(self) -> list[Settings]:
        def tile(values: int, warps: int, stages: int) -> Settings:
            return {"BLOCK_V": min(values, self.size), "num_warps": warps, "num_stages": stages}

        if family() == "hopper":
            return [tile(64, 4, 3)]
        return [tile(32, 4, 1), tile(64, 4, 1), tile(16, 2, 1)]

    def run(self, inputs: Inputs, settings: Settings) -> Outputs:
        _, _, weights, _, state, slots, starts, resumes, _, out = inputs
        gdn_prefill(*inputs.projections(), weights, state, slots, starts, resumes, out, settings)
        return out, *state


@dataclass(frozen=True, kw_only=True)
class GdnDecodeCase(GdnCase):
    def candidates(self) -> list[Settings]:
        return [{"num_warps": 16 if family() == "hopper" else 8}, {"num_warps": 4}]

    def run(self, inputs: Inputs, settings: Settings) -> Outputs:
        qkvz, ba, weights, norm, state, slots, _, _, readers, out = inputs
        gdn_decode(qkvz, ba, weights, norm, state, slots, readers, out, settings)
        return out, *state, readers

    def expect(self, inputs: Inputs) -> Outputs:
        out, *state = super().expect(inputs)
        gate = inputs.qkvz[:, -self.heads * self.size :].view(out.shape)
        return gated_norm(out, gate, inputs.norm), *state, inputs.readers
