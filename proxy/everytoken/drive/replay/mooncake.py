"""Mooncake's traces: a JSON line for each request, with an id for each block of its prompt."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec

from everytoken.drive.replay.tokens import seed_of
from everytoken.errors import UserError
from everytoken.files import read_lines
from everytoken.store.captures.blocks import BLOCK_TOKENS, hashes_of
from everytoken.store.captures.format import Entry
from everytoken.store.captures.index import Index
from everytoken.wire.request import COMPLETIONS

_MOST_TOKENS = 1 << 24
_Tokens = Annotated[int, msgspec.Meta(ge=0, le=_MOST_TOKENS)]


class Line(msgspec.Struct, kw_only=True, gc=False):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)]  # milliseconds
    input_length: _Tokens
    output_length: _Tokens
    hash_ids: list[int] = []  # the last block may be partial


def is_mooncake(start: str) -> bool:
    return '"input_length"' in start and '"started_at"' not in start


def read_mooncake(path: Path, *, block_tokens: int) -> Iterator[tuple[Entry, list[int]]]:
    """Each line as a shape, with a hash for each block that covers the blocks before it too."""
    decode = msgspec.json.Decoder(Line).decode
    for count, (number, text) in enumerate(read_lines(path), 1):
        try:
            line = decode(text)
        except (msgspec.DecodeError, RecursionError) as error:
            raise UserError(f"{path}, line {number}: not a Mooncake request: {error}") from None
        whole, begun = line.input_length // block_tokens, -(-line.input_length // block_tokens)
        if line.hash_ids and len(line.hash_ids) not in (whole, begun):
            raise UserError(
                f"{path}, line {number}: {len(line.hash_ids)} hash_ids do not cover "
                f"{line.input_length:,} tokens in blocks of {block_tokens}; set --block-tokens"
            )
        entry = Entry(
            id=f"request-{count}",
            started_at=line.timestamp / 1000,
            duration_s=0.0,
            prompt_tokens=line.input_length,
            output_tokens=line.output_length,
            mode="shape",
            endpoint=COMPLETIONS,
            model="",
        )
        yield entry, [seed_of(str(value)) for value in line.hash_ids]


def write_mooncake(index: Index, *, block_tokens: int, warnings: list[str]) -> Iterator[bytes]:
    """A line for each prompt, by arrival. Equal ids mean equal prompts up to the block's end.

    There is no `session_id`: given one, AIPerf adds each turn to the ones before, and these
    prompts hold their history already.
    """
    if block_tokens % BLOCK_TOKENS:
        raise UserError(f"--block-tokens must be a multiple of {BLOCK_TOKENS}")
    numbers: dict[tuple[int, int], int] = {}
    first_s, without_length, without_ids = None, 0, 0
    for stored in index.by_arrival():
        entry, content = stored.entry, index.content(stored)
        lengths = content.prompt_lengths if content else []
        chains = hashes_of(content) if content else []
        if not lengths and entry.prompt_tokens:
            lengths, chains = [entry.prompt_tokens], [[]]
            without_ids += 1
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
    if without_length:
        warnings.append(f"{without_length:,} requests have no prompt length, and are left out")
