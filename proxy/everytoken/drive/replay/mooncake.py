"""Writes a recording in Mooncake's format: a line for each prompt, with an id for each block."""

import math
from collections.abc import Iterator

import msgspec

from everytoken.errors import UserError
from everytoken.store.captures.blocks import BLOCK_TOKENS, hashes_of
from everytoken.store.captures.index import Index


class Line(msgspec.Struct, kw_only=True, gc=False):
    timestamp: int  # milliseconds
    input_length: int
    output_length: int
    hash_ids: list[int]  # the last block may be partial


def write_mooncake(index: Index, *, block_tokens: int, warnings: list[str]) -> Iterator[bytes]:
    """A line for each prompt, by arrival. Equal ids mean equal prompts up to the block's end.

    There is no `session_id`: given one, AIPerf adds each turn to the ones before, and these
    prompts hold their history already.
    """
    if block_tokens % BLOCK_TOKENS:
        raise UserError(f"--block-tokens must be a multiple of {BLOCK_TOKENS}")
    numbers: dict[tuple[int, int], int] = {}
    first_s, without_length, without_ids, unreadable = None, 0, 0, 0
    for stored in index.by_arrival():
        entry, content = stored.entry, index.content(stored)
        lengths = content.prompt_lengths if content else []
        chains = hashes_of(content) if content else []
        if not lengths and entry.prompt_tokens:
            lengths, chains = [entry.prompt_tokens], [[]]
            without_ids += content is not None
            unreadable += content is None
        without_length += not lengths
        for length, chain in zip(lengths, chains, strict=False):
            first_s = entry.started_at if first_s is None else first_s
            hash_ids = []
            for start in range(0, length, block_tokens):
                end = min(start + block_tokens, length)
                last = end // BLOCK_TOKENS - 1
                is_hashed = start // BLOCK_TOKENS <= last < len(chain)
                # The end is part of the key: to AIPerf, an id stands for one number of tokens.
                key = (chain[last], end) if is_hashed else (len(numbers), -1)
                hash_ids.append(numbers.setdefault(key, len(numbers)))
            line = Line(
                timestamp=round((entry.started_at - first_s) * 1000),
                input_length=length,
                output_length=max(1, math.ceil(entry.output_tokens / entry.choices)),
                hash_ids=hash_ids,
            )
            yield msgspec.json.encode(line) + b"\n"
    if without_ids:
        warnings.append(f"{without_ids:,} requests gave no ids, so they share no prefix")
    if unreadable:
        warnings.append(f"{unreadable:,} prompts were dropped or damaged, so they share no prefix")
    if without_length:
        warnings.append(f"{without_length:,} requests have no prompt length, and are left out")
