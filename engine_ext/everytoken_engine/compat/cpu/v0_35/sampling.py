"""The two parts of sampling that vLLM has only in C++ and Triton. It passes by position."""

import numpy as np
import torch
from torch import Tensor


def restrict_logits(
    logits: Tensor,  # (rows, vocabulary)
    requests: Tensor,  # each row's place in the tables below
    positions: Tensor,
    allowed_counts: Tensor,
    allowed_ids: Tensor,
    bias_counts: Tensor,
    bias_ids: Tensor,
    biases: Tensor,
    least_lengths: Tensor,
    stop_counts: Tensor,
    has_grammar: Tensor,
    stop_ids: Tensor,
    _any_has_grammar: bool,
) -> None:
    """Apply `allowed_token_ids`, `logit_bias` and `min_tokens`."""
    for row, request, position in zip(logits, requests.tolist(), positions.tolist(), strict=True):
        if count := allowed_counts[request]:
            allowed = allowed_ids[request, :count]
            kept = row[allowed]
            row.fill_(-torch.inf)[allowed] = kept
        if count := bias_counts[request]:
            row[bias_ids[request, :count]] += biases[request, :count]
        if position + 1 < least_lengths[request]:
            stops = stop_ids[request, : stop_counts[request]]
            kept = row[stops]
            row[stops] = -torch.inf
            if has_grammar[request] and row.max() == -torch.inf:  # the grammar can only end here
                row[stops] = kept


def sample(
    logits: Tensor,  # (rows, vocabulary)
    requests: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    divide_by_temperature: bool,
    _is_drafting: bool,
    _use_fp64: bool,
) -> Tensor:
    """Draw each row's token. A draw depends on its seed and position, and not on the batch."""
    tokens = logits.argmax(-1)
    for index, request in enumerate(requests.tolist()):
        if temperature := float(temperatures[request]):
            scores = logits[index].double() / (temperature if divide_by_temperature else 1)
            random = np.random.default_rng([int(seeds[request]) % 2**64, int(positions[index])])
            tokens[index] = (scores + torch.from_numpy(random.gumbel(size=len(scores)))).argmax()
    return tokens
