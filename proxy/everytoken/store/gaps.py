"""Tallies inter-token latencies exactly, in bounded memory, at hundreds of millions a run."""

import struct

import numpy as np

from everytoken.store.stats import Tally

_PENDING_BYTES = 8 << 20
_COUNTED_US = 1 << 21  # shorter gaps have a counter each, which spares sorting them


class Gaps:
    """One tier's gaps. Chunk times wait in a buffer, and are tallied in bulk."""

    def __init__(self) -> None:
        self._counts = np.zeros(_COUNTED_US, np.int64)
        self._others = Tally()
        self._clear()

    def _clear(self) -> None:
        self._times = bytearray()
        self._firsts: list[int] = []
        self._bundles: list[tuple[int, bytes]] = []  # choices with several tokens in a chunk

    def add(self, times_us: list[int], tokens: list[int]) -> None:
        count = len(times_us)
        if count != len(tokens):
            raise ValueError("chunk_at_us and chunk_tokens differ in length")
        if count < 2:
            return
        first = len(self._times) // 8
        self._firsts.append(first)
        self._times += struct.pack(f"{count}q", *times_us)
        if tokens != [1] * count:
            self._bundles.append((first, struct.pack(f"{count}I", *tokens)))
        if len(self._times) > _PENDING_BYTES:
            self._flush()

    def _flush(self) -> None:
        times_us = np.frombuffer(self._times, np.int64)
        tokens = np.ones(len(times_us), np.uint32)
        for first, packed in self._bundles:
            tokens[first : first + len(packed) // 4] = np.frombuffer(packed, np.uint32)
        tokens[self._firsts] = 0  # a choice's first chunk follows no gap
        gaps_us = np.diff(times_us, prepend=0)
        counted = (tokens == 1) & (gaps_us >= 0) & (gaps_us < _COUNTED_US)
        np.add.at(self._counts, gaps_us[counted], 1)
        others = ~counted & (tokens > 0)
        shares = tokens[others].astype(np.int64)
        self._others.add(gaps_us[others] / 1e6 / shares, shares)
        self._clear()

    def tally(self) -> Tally:
        self._flush()
        gaps_us = np.flatnonzero(self._counts)
        tally = Tally()
        tally.add(gaps_us / 1e6, self._counts[gaps_us])
        tally.add(self._others.values, self._others.counts)
        return tally
