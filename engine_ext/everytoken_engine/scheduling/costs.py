"""What a step costs on this model and card, learnt from the steps themselves."""

from collections import deque
from math import log2
from statistics import median

_SAMPLES = 15
_SIZES_PER_DOUBLING = 6
_CONTEXT_TOKENS = 16_384  # attention makes each token dearer, by about once more at this depth
_KEPT_OF_PAST_READS = 0.9


def work_of(*, offset: int, tokens: int) -> float:
    """Reading so many tokens from that depth, in tokens at a prompt's start."""
    return tokens * (1 + (offset + tokens / 2) / _CONTEXT_TOKENS)


def _size(decoding: int) -> int:
    return round(_SIZES_PER_DOUBLING * log2(max(1, decoding)))


class Costs:
    def __init__(self) -> None:
        self._decodes_s: dict[int, deque[float]] = {}
        self._read_s = self._read_work = 0.0

    def saw_decode(self, decoding: int, seconds: float) -> None:
        if (size := _size(decoding)) not in self._decodes_s:
            self._decodes_s[size] = deque(maxlen=_SAMPLES)
        self._decodes_s[size].append(seconds)

    def saw_read(self, work: float, seconds: float) -> None:
        self._read_s = _KEPT_OF_PAST_READS * self._read_s + seconds
        self._read_work = _KEPT_OF_PAST_READS * self._read_work + work

    def decode_s(self, decoding: int) -> float | None:
        """A step that only decodes so many, by the latest of the nearest size. None before any."""
        if not self._decodes_s:
            return None
        size = _size(decoding)
        return median(self._decodes_s[min(self._decodes_s, key=lambda each: abs(each - size))])

    def read_s(self, work: float) -> float:
        """What reading adds to a step."""
        return work * self._read_s / self._read_work if self._read_work else 0.0
