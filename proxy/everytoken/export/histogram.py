"""A histogram in a plain list, which takes a whole request's samples at C speed."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, repeat
from operator import mul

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

    def add_microseconds(self, samples: Iterable[float], times: Sequence[int]) -> None:
        """Each sample counts so many `times`."""
        samples = list(samples)
        buckets = map(bisect_left, repeat(self._edges.microseconds), samples)
        for (bucket, weight), count in Counter(zip(buckets, times, strict=True)).items():
            self._counts[bucket] += weight * count
        self.sum_s += sum(map(mul, samples, times)) / 1e6

    def buckets(self) -> list[tuple[str, float]]:
        return list(zip(self._edges.labels, accumulate(self._counts), strict=True))
