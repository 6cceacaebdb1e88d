"""Hashes of blocks of token ids. Each covers all ids before it too, as the engine's cache does."""

import hashlib
import time

import numpy as np

from everytoken.store.captures.format import Content
from everytoken.store.captures.media import marked, media_of

BLOCK_TOKENS = 16  # vLLM's smallest block on a card; its larger ones are multiples
# Hashing is most of what `shape` costs the proxy. So past its first 1,024 tokens, it hashes four
# blocks as one, which puts a shared prefix's length off by under 5%.
_FINE_BLOCKS, _COARSE_BLOCKS = 64, 4
_HASHES_PER_TURN = 1024


def count_ids(ids: bytes) -> int:
    """`ids` is the inside of a JSON array, with no spaces."""
    return int(np.count_nonzero(np.frombuffer(ids, np.uint8) == ord(","))) + 1 if ids else 0


def shape_tokens_at(position: int) -> int:
    """How many tokens share a hash with the one at this position of a shape."""
    return BLOCK_TOKENS * (1 if position < _FINE_BLOCKS * BLOCK_TOKENS else _COARSE_BLOCKS)


def _hash_blocks(ids: bytes, *, key: bytes, step: int) -> bytes:
    """SHA-256 of the key and the ids up to a block's end, cut to 8 bytes. A comma ends each id."""
    ends = np.flatnonzero(np.frombuffer(ids, np.uint8) == ord(","))[
        BLOCK_TOKENS - 1 :: BLOCK_TOKENS
    ]
    chosen = ends[:_FINE_BLOCKS].tolist() + ends[_FINE_BLOCKS + step - 1 :: step].tolist()
    state = hashlib.sha256(key)
    update, digest = state.update, state.digest
    digests, start = [], 0
    for first in range(0, len(chosen), _HASHES_PER_TURN):
        if first:
            time.sleep(0)  # in the proxy, the thread that relays tokens may be waiting
        for end in chosen[first : first + _HASHES_PER_TURN]:
            update(ids[start:end])
            digests.append(digest())
            start = end
    return np.frombuffer(b"".join(digests), np.uint64)[::4].tobytes()


def chains_of(
    prompts: list[bytes], outputs: list[bytes | None], *, key: bytes, step: int = _COARSE_BLOCKS
) -> list[bytes]:
    """The engine caches an answer too, so a lone answer's blocks follow its prompt's."""
    answer = [outputs[0]] if len(prompts) == len(outputs) == 1 and outputs[0] else []
    return [_hash_blocks(b",".join((ids, *answer, b"")), key=key, step=step) for ids in prompts]


def hashes_of(content: Content) -> list[list[int]]:
    """For each prompt, a signed 64-bit number for each block of 16 tokens that is known."""
    if not content.hashes:  # `full` has the ids, so it stores no hashes
        media = media_of(content)
        prompts = [marked(ids, media) for ids in content.prompts]
        chains = chains_of(prompts, content.outputs, key=content.scope, step=1)
        return [np.frombuffer(chain, "<i8").tolist() for chain in chains]
    stored = [np.frombuffer(chain, "<i8") for chain in content.hashes]
    within = np.arange(_COARSE_BLOCKS)
    return [
        chain[:_FINE_BLOCKS].tolist() + (chain[_FINE_BLOCKS:, None] ^ within).ravel().tolist()
        for chain in stored
    ]
