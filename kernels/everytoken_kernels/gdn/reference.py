"""Gated DeltaNet in plain PyTorch, a token at a time, in fp32."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch.nn.functional import silu, softplus

TAPS = 4
L2_EPS = 1e-6

# Each row's offset and slot. Where both are above 0, that slot also gets the row's state as it is
# after `offset` tokens, a multiple of 64.
Checkpoints = tuple[torch.Tensor, torch.Tensor]


class Weights(NamedTuple):
    conv: torch.Tensor  # (channels, TAPS); the channels are the queries, the keys, the values
    a_log: torch.Tensor  # (value heads,)
    dt_bias: torch.Tensor


class State(NamedTuple):
    """Every request's state. Each slot's memory is contiguous; nothing else need be."""

    conv: torch.Tensor  # (slots, TAPS - 1 or more, channels): the latest inputs, oldest first
    memory: torch.Tensor  # (slots, value heads, value size, key size)

    def heads(self) -> tuple[int, int, int]:
        """Key heads, value heads, and the size of both."""
        _, value_heads, size, key_size = self.memory.shape
        channels = self.conv.shape[2]
        if key_size != size or self.memory.stride()[1:] != (size * size, size, 1):
            raise ValueError(f"unsupported recurrent state: {self.memory.shape}")
        if self.conv.shape[1] < TAPS - 1:
            raise ValueError(f"unsupported convolution state: {self.conv.shape}")
        return (channels // size - value_heads) // 2, value_heads, size

    def conv_strides(self) -> dict[str, int]:
        slot, age, channel = self.conv.stride()
        return {"history_stride": slot, "AGE_STRIDE": age, "CHANNEL_STRIDE": channel}


def gated_delta_net(
    qkv: torch.Tensor,  # (tokens, channels)
    b: torch.Tensor,  # (tokens, value heads): how strongly each token writes
    a: torch.Tensor,  # and how much it forgets
    weights: Weights,
    state: State,
    slots: torch.Tensor,  # (rows,), 0 or -1 for padding
    starts: torch.Tensor,  # (rows + 1,)
    resumes: torch.Tensor,  # (rows,): whether the slot holds this request's state
    checkpoints: Checkpoints | None = None,
) -> torch.Tensor:
    """Advance `state`, and return (tokens, value heads, size), with zeros for padding."""
    key_heads, value_heads, size = state.heads()
    out = qkv.new_zeros((len(qkv), value_heads, size), dtype=torch.float32)
    strength = b.float().sigmoid()[..., None]
    decay = (-weights.a_log.float().exp() * softplus(a.float() + weights.dt_bias.float())).exp()
    edges = starts.tolist()
    for row, slot in enumerate(slots.tolist()):
        first, end = edges[row : row + 2]
        if slot <= 0 or first == end:
            continue
        history, memory = state.conv[slot, : TAPS - 1].float(), state.memory[slot].float()
        if not resumes[row]:
            history, memory = torch.zeros_like(history), torch.zeros_like(memory)
        inputs = torch.cat([history, qkv[first:end].float()])
        mixed = silu((inputs.unfold(0, TAPS, 1) * weights.conv.float()).sum(-1))
        q, k, v = mixed.unflatten(1, (-1, size)).split([key_heads, key_heads, value_heads], dim=1)
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_EPS) for x in (q, k))
        q, k = (x.repeat_interleave(value_heads // key_heads, dim=1)[:, :, None] for x in (q, k))
        offset, saved = (int(each[row]) for each in checkpoints) if checkpoints else (0, 0)
        for step, token in enumerate(range(first, end)):
            memory = memory * decay[token, :, None, None]
            correction = strength[token] * (v[step] - (memory * k[step]).sum(-1))
            memory = memory + correction[..., None] * k[step]
            out[token] = (memory * q[step]).sum(-1) * size**-0.5
            if step + 1 == offset and saved > 0:
                state.conv[saved, : TAPS - 1] = inputs[offset : offset + TAPS - 1]
                state.memory[saved] = memory
        state.conv[slot, : TAPS - 1] = inputs[1 - TAPS :]
        state.memory[slot] = memory
    return out


def verify(
    qkv: torch.Tensor,
    b: torch.Tensor,
    a: torch.Tensor,
    weights: Weights,
    state: State,
    slots: torch.Tensor,  # (rows, drafts + 1)
    starts: torch.Tensor,
    accepted: torch.Tensor,
) -> torch.Tensor:
    """`gated_delta_net` from the last accepted token on, with the states that `verify.py` lists."""
    _, value_heads, size = state.heads()
    out = qkv.new_zeros((len(qkv), value_heads, size), dtype=torch.float32)
    slot, edges, resumes = torch.tensor([1]), torch.tensor([0, 1]), torch.tensor([True])
    for own, (first, end), count in zip(
        slots.tolist(), pairwise(starts.tolist()), accepted.tolist(), strict=True
    ):
        if own[0] <= 0 or first == end:
            continue
        history, memory = state.conv[own[0], count - 1 :][: TAPS - 1], state.memory[own[count - 1]]
        running = State(*(torch.stack([each, each]).float() for each in (history, memory)))
        for token in range(first, end):
            one = slice(token, token + 1)
            out[one] = gated_delta_net(
                qkv[one], b[one], a[one], weights, running, slot, edges, resumes
            )
            state.memory[own[token - first]] = running.memory[1]
        inputs = torch.cat([history[1:], qkv[first:end]])
        state.conv[own[0], : len(inputs)] = inputs
    return out
