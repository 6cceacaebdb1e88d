"""Gated DeltaNet's cases and candidate settings."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from everytoken_kernels.card import Settings, family, has_gluon
from everytoken_kernels.case import Case, Outputs
from everytoken_kernels.gdn.decode import ROW_LIMITS, gdn_decode
from everytoken_kernels.gdn.prefill import gdn_prefill
from everytoken_kernels.gdn.reference import (
    TAPS,
    Checkpoints,
    State,
    Weights,
    gated_delta_net,
    verify,
)
from everytoken_kernels.gdn.verify import gdn_verify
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


def _advance(inputs: Inputs, checkpoints: Checkpoints | None = None) -> Outputs:
    _, _, weights, _, state, slots, starts, resumes, _, _ = inputs
    projections = inputs.projections()
    out = gated_delta_net(*projections, weights, state, slots, starts, resumes, checkpoints)
    return out, *state


@dataclass(frozen=True, kw_only=True)
class GdnCase(Case):
    key_heads: int
    heads: int
    size: int
    # Each row's tokens, and whether it resumes a state. None is a padding row, of slot 0 or -1.
    rows: tuple[tuple[int, bool | None], ...]
    state_dtype: str = "float32"
    drafts: int = 0  # each lengthens the convolution's state by one input
    channels_first: bool = False  # that state's order in memory

    @property
    def slot_count(self) -> int:
        return len(self.rows) + 2

    def inputs(self, device: str) -> Inputs:
        """Slots are shuffled and spaced out. Those of rows that start afresh hold NaN."""
        counts, resumes = zip(*self.rows, strict=True)
        tokens, rows, heads = sum(counts), len(counts), self.heads
        channels = (2 * self.key_heads + heads) * self.size
        memory = self.random(device, self.slot_count, 2, heads, self.size, self.size, scale=0.1)
        history = self.random(device, self.slot_count, 2, TAPS - 1 + self.drafts, channels)
        if self.channels_first:
            history = history.mT.contiguous().mT
        state = State(history[:, 0], memory.to(getattr(torch, self.state_dtype))[:, 0])
        slots = (1 + torch.randperm(rows + 1))[:rows].tolist()
        for row, resumed in enumerate(resumes):
            if resumed is None:
                slots[row] = -(row % 2)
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

    def bytes_read(self) -> int:
        tokens = sum(count for count, _ in self.rows)
        channels = (2 * self.key_heads + self.heads) * self.size
        return 2 * tokens * channels + 4 * len(self.rows) * self.heads * self.size**2


@dataclass(frozen=True, kw_only=True)
class GdnPrefillCase(GdnCase):
    checkpoints: bool = False  # each row of over 64 tokens saves its state after its first chunk
    graphed = False

    @property
    def slot_count(self) -> int:
        return super().slot_count + self.checkpoints * len(self.rows)

    def _checkpoints(self, inputs: Inputs) -> Checkpoints | None:
        if not self.checkpoints:
            return None
        offsets = torch.where(inputs.starts.diff() > 64, 64, 0).int()
        slots = torch.arange(super().slot_count, self.slot_count, device=offsets.device)
        return offsets, slots.int()

    def expect(self, inputs: Inputs) -> Outputs:
        return _advance(inputs, self._checkpoints(inputs))

    def candidates(self) -> list[Settings]:
        def tile(values: int, warps: int, stages: int) -> Settings:
            return {"BLOCK_V": min(values, self.size), "num_warps": warps, "num_stages": stages}

        if family() == "hopper":
            return [tile(64, 4, 3)]
        if family() == "interpreter":  # where a program takes as long whatever its size
            return [tile(128, 4, 1)]
        return [tile(32, 4, 1), tile(64, 4, 1), tile(16, 2, 1)]

    def run(self, inputs: Inputs, settings: Settings) -> Outputs:
        _, _, weights, _, state, slots, starts, resumes, _, out = inputs
        gdn_prefill(
            *inputs.projections(),
            weights,
            state,
            slots,
            starts,
            resumes,
            out,
            settings,
            self._checkpoints(inputs),
        )
        return out, *state


@dataclass(frozen=True, kw_only=True)
class GdnDecodeCase(GdnCase):
    def candidates(self) -> list[Settings]:
        def tile(warps: int, pieces: int, run: int) -> Settings:
            held = {1: 1, 4: 2, 8: 3}[pieces]
            return {"PIECES": pieces, "HELD": held, "RUN": min(run, self.size), "num_warps": warps}

        # One row needs many warps to be quick. Many need several small programs on a processor.
        whole = [tile(8, 1, 64), tile(4, 1, 32)]
        if len(self.rows) <= ROW_LIMITS[0]:
            return whole
        if family() == "interpreter":  # where each piece takes as long as the whole
            return [tile(4, 1 if len(self.rows) <= ROW_LIMITS[1] else 4, 32)]
        return [tile(4, 4, 32) if len(self.rows) <= ROW_LIMITS[1] else tile(4, 8, 64), *whole]

    def run(self, inputs: Inputs, settings: Settings) -> Outputs:
        qkvz, ba, weights, norm, state, slots, _, _, readers, out = inputs
        gdn_decode(qkvz, ba, weights, norm, state, slots, readers, out, settings)
        return out, *state, readers

    def expect(self, inputs: Inputs) -> Outputs:
        out, *state = _advance(inputs)
        gate = inputs.qkvz[:, -self.heads * self.size :].view(out.shape)
        return gated_norm(out, gate, inputs.norm), *state, inputs.readers


class VerifyInputs(NamedTuple):
    plain: Inputs  # whose slots are (rows, drafts + 1)
    accepted: torch.Tensor


@dataclass(frozen=True, kw_only=True)
class GdnVerifyCase(GdnCase):
    """The rows' last steps accepted 1, 2, 3 ... tokens."""

    @property
    def slot_count(self) -> int:
        return len(self.rows) * (self.drafts + 1) + 2

    def candidates(self) -> list[Settings]:
        warps = {"hopper": (16, 8), "interpreter": (8,)}.get(family(), (8, 16))
        portable: list[Settings] = [{"num_warps": each} for each in warps]
        gluon = family() == "hopper" and has_gluon()
        return [{"LANES": 8, "num_warps": 16}, *portable] if gluon else portable

    def inputs(self, device: str) -> VerifyInputs:  # type: ignore[override]
        plain, most = super().inputs(device), self.drafts + 1
        slots = 1 + torch.randperm(self.slot_count - 2).view(-1, most)
        for row, (_, resumed) in enumerate(self.rows):
            if resumed is None:
                slots[row] = -(row % 2)
        accepted = 1 + torch.arange(len(self.rows)) % most
        return VerifyInputs(plain._replace(slots=slots.int().to(device)), accepted.int().to(device))

    def run(self, inputs: VerifyInputs, settings: Settings) -> Outputs:
        plain = inputs.plain
        arguments = plain._asdict()
        del arguments["resumes"]
        gdn_verify(**arguments, accepted=inputs.accepted, settings=settings)
        return plain.out, *plain.state, plain.readers

    def expect(self, inputs: VerifyInputs) -> Outputs:
        qkvz, _, weights, norm, state, slots, starts, _, readers, _ = inputs.plain
        out = verify(*inputs.plain.projections(), weights, state, slots, starts, inputs.accepted)
        gate = qkvz[:, -self.heads * self.size :].view(out.shape)
        return gated_norm(out, gate, norm), *state, readers
