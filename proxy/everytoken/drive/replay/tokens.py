"""Makes token prompts from block hashes: equal hashes give equal tokens, on every run."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

# Ordinary tokens in every vocabulary of 32,000 or more, whichever end holds its special ones.
_LOWEST_ID, _ID_COUNT = 1000, 30_000

Ids = npt.NDArray[np.uint64]


class Answer(NamedTuple):
    """From `start` on, a block holds an answer, which the replay makes of one token repeated."""

    start: int
    token: int


def seed_of(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little", signed=True)


def own_seed_of(request_id: str, started_at: float) -> int:
    """For the blocks that a request shares with no other."""
    return seed_of(f"{request_id} {started_at}")


def _scrambled(values: Ids) -> Ids:
    """SplitMix64's finalizer. NumPy's generators may change between versions; this cannot."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)


def token_of(seed: int) -> int:
    return _LOWEST_ID + seed % _ID_COUNT


def scaled(tokens: int, scale: float) -> int:
    return math.ceil(tokens * scale)


def make_prompt(
    hashes: Sequence[int],
    *,
    tokens: int,
    block_tokens: int,
    own_seed: int,
    answers: Mapping[int, Answer],
    salt: int = 0,
    scale: float = 1.0,
) -> list[int]:
    """Blocks past the last hash come from `own_seed`, and are shared with nothing.

    Scaling keeps tokens at even steps, so a shared prefix stays shared.
    """
    blocks = math.ceil(tokens / block_tokens)
    known = np.array(hashes[:blocks], np.int64).view(np.uint64)
    own = np.arange(len(known), blocks, dtype=np.uint64) + np.uint64(own_seed % 2**63)
    seeds = _scrambled(np.concatenate([known, own]) ^ np.uint64(salt % 2**64))
    places = np.arange(1, block_tokens + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    ids = _scrambled(seeds[:, None] + places) % np.uint64(_ID_COUNT) + np.uint64(_LOWEST_ID)
    if answers:
        for block, value in enumerate(hashes[:blocks]):
            if answer := answers.get(value):
                ids[block, answer.start :] = answer.token
    kept = np.minimum(np.arange(scaled(tokens, scale)) / scale, tokens - 1).astype(np.intp)
    prompt: list[int] = ids.ravel()[kept].tolist()
    return prompt
