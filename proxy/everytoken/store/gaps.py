"""Tallies inter-token latencies exactly, in bounded memory, at hundreds of millions a run."""

from array import array

import numpy as np

from everytoken.store.stats import Floats, Ints, Tally

_PENDING = 1 << 18  # each batch must fetch the counters into the processor's cache again
_COUNTED_US = 1 << 21  # shorter gaps have a counter each, which spares sorting them
_UNSORTED = 1 << 20


class Gaps:
    """One tier's gaps. Chunk times wait in a buffer, and are tallied in bulk."""

    def __init__(self) -> None:
        self._counts: Ints = np.zeros(1, np.int64)  # by microseconds, up to the longest so far
        self._others = Tally()
        self._unsorted: list[tuple[Floats, Ints]] = []
        self._unsorted_count = 0
        self._clear()

    def _clear(self) -> None:
        self._times = array("Q")  # it takes a list far quicker than a signed one does
        self._firsts: list[int] = []
        self._bundles: list[tuple[int, array[int]]] = []  # choices with several tokens in a chunk

    def add(self, times_us: list[int], tokens: list[int] | None) -> None:
        """Without `tokens`, each chunk has one."""
        count = len(times_us)
        if tokens is not None and count != len(tokens):
            raise ValueError("chunk_at_us and chunk_tokens differ in length")
        if count < 2:
            return
        first = len(self._times)
        bundles = array("I", tokens) if tokens and tokens.count(1) != count else None
        self._times.fromlist(times_us)  # all or none
        self._firsts.append(first)
        if bundles:
            self._bundles.append((first, bundles))
        if len(self._times) > _PENDING:
            self._flush()

    def _flush(self) -> None:
        times_us = np.frombuffer(self._times, np.int64)
        gaps_us = np.empty_like(times_us)  # a choice's first is never read
        np.subtract(times_us[1:], times_us[:-1], out=gaps_us[1:])
        tokens = np.ones(len(gaps_us), np.uint32)
        for first, bundles in self._bundles:
            tokens[first : first + len(bundles)] = bundles
        tokens[self._firsts] = 0  # a choice's first chunk follows no gap
        is_long = gaps_us.view(np.uint64) >= np.uint64(_COUNTED_US)  # or negative
        others = np.flatnonzero(is_long | (tokens != 1))
        if len(shared := others[tokens[others] > 0]):
            shares = tokens[shared].astype(np.int64)
            self._unsorted.append((gaps_us[shared] / 1e6 / shares, shares))
            self._unsorted_count += len(shares) + 16  # which stands for the arrays themselves
        gaps_us[others] = 0
        self._counts[0] -= len(others)
        if (size := 1 << int(gaps_us.max()).bit_length()) > len(self._counts):
            self._counts = np.pad(self._counts, (0, size - len(self._counts)))
        np.add.at(self._counts, gaps_us, np.int64(1))  # three times as quick as with an int
        self._clear()
        if self._unsorted_count > _UNSORTED:
            self._sort()

    def _sort(self) -> None:
        if self._unsorted:
            self._others.add(*map(np.concatenate, zip(*self._unsorted, strict=True)))
        self._unsorted, self._unsorted_count = [], 0

    def tally(self) -> Tally:
        if self._times:
            self._flush()
        self._sort()
        gaps_us = np.flatnonzero(self._counts)
        tally = Tally()
        tally.add(gaps_us / 1e6, self._counts[gaps_us])
        tally.add(self._others.values, self._others.counts)
        return tally
