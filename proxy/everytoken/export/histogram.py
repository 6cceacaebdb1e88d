"""A histogram in a plain list, which takes a whole request's samples at C speed."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from operator import sub

from prometheus_client.utils import floatToGoString


class Edges:
    """Upper bucket edges in seconds, evenly spaced on a log scale from 10^low to 10^high."""

    def __init__(self, low: int, high: int, per_decade: int) -> None:
        steps = range(low * per_decade, high * per_decade + 1)
        self.seconds = [float(f"{10 ** (step / per_decade):.4g}") for step in steps]
        self.microseconds = [round(edge * 1e6, 6) for edge in self.seconds]
        self.labels = [*map(floatToGoString, self.seconds), "+Inf"]


class Histogram:
    __slots__ = ("_counts", "_edges", "sum_s")

    def __init__(self, edges: Edges) -> None:
        self.sum_s = 0.0
        self._edges = edges
        self._counts = [0] * len(edges.labels)

    def add(self, seconds: float) -> None:
        self._counts[bisect_left(self._edges.seconds, seconds)] += 1
        self.sum_s += seconds

    def add_gaps(self, at_us: Sequence[int], tokens: Sequence[int]) -> None:
        """For each chunk after the first, its gap over its tokens, once for each of them."""
        gaps_us, sizes = list(map(sub, at_us[1:], at_us)), tokens[1:]
        self.sum_s += sum(gaps_us) / 1e6
        edges_us = self._edges.microseconds
        if sizes.count(1) < len(sizes):
            for gap_us, size in zip(gaps_us, sizes, strict=True):
                self._counts[bisect_left(edges_us, gap_us / size)] += size
            return
        gaps_us.sort()  # a stream's gaps fall in a few buckets
        start = 0
        while start < len(gaps_us):
            bucket = bisect_left(edges_us, gaps_us[start])
            end = bisect_right(gaps_us, edges_us[bucket]) if edges_us[bucket:] else len(gaps_us)
            self._counts[bucket] += end - start
            start = end

    def buckets(self) -> list[tuple[str, float]]:
        return list(zip(self._edges.labels, accumulate(self._counts), strict=True))
