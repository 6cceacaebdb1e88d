"""Hashes of blocks of token ids. Each covers all ids before it too, as the engine's cache does."""

import hashlib
import time

import numpy as np

from everytoken.traces._capture_format import Content

BLOCK_TOKENS = 16  # vLLM's smallest block on a card; its larger ones are multiples
HASH_BYTES = 8
_BLOCKS_PER_TURN = 1024


def count_ids(ids: bytes) -> int:
    """`ids` is the inside of a JSON array, with no spaces."""
    return int(np.count_nonzero(np.frombuffer(ids, np.uint8) == ord(","))) + 1 if ids else 0


def hash_blocks(ids: bytes, *, key: bytes) -> bytes:
    """SHA-256 of the key and the ids up to each whole block's end, cut to 8 bytes."""
    commas = np.flatnonzero(np.frombuffer(ids + b",", np.uint8) == ord(","))
    ends = commas[BLOCK_TOKENS - 1 :: BLOCK_TOKENS].tolist()
    state = hashlib.sha256(key)
    update, digest = state.update, state.digest
    digests, start = [], 0
    for first in range(0, len(ends), _BLOCKS_PER_TURN):
        if first:
            time.sleep(0)  # in the proxy, the thread that relays tokens may be waiting
        for end in ends[first : first + _BLOCKS_PER_TURN]:
            update(ids[start:end])
            digests.append(digest())
            start = end
    return np.frombuffer(b"".join(digests), np.uint64)[:: 32 // HASH_BYTES].tobytes()


def chains_of(prompts: list[bytes], outputs: list[bytes | None], *, key: bytes) -> list[bytes]:
    """The engine caches an answer too, so a lone answer's blocks follow its prompt's."""
    if len(prompts) == len(outputs) == 1 and outputs[0]:
        prompts = [prompts[0] + b"," + outputs[0]]
    return [hash_blocks(ids, key=key) for ids in prompts]


def hashes_of(content: Content) -> list[list[int]]:
    """Each prompt's hashes, as signed 64-bit numbers. `full` has the ids, so it stores none."""
    chains = content.hashes or chains_of(content.prompts, content.outputs, key=content.scope)
    return [np.frombuffer(chain, "<i8").tolist() for chain in chains]
