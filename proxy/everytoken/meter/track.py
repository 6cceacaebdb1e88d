"""One choice's chunks, in plain arrays: 13 bytes a token."""

from array import array
from collections.abc import Iterator
from operator import sub
from typing import Any

from everytoken.meter.record import Choice
from everytoken.wire.reading import CONTENT, SILENT, TOOL_CALL


class Track:
    """A chunk of one token with its id is one append to each of `at_us`, `kinds` and `ids`."""

    __slots__ = (
        "_answer_at_us",
        "_extra",
        "_extra_silent",
        "_gaps_taken",
        "_sizes",
        "at_us",
        "finish_reason",
        "ids",
        "kinds",
    )

    def __init__(self) -> None:
        self.at_us = array("q")
        self.kinds = bytearray()
        self.ids = array("i")
        self.finish_reason: str | None = None
        self._sizes: dict[int, int] = {}  # tokens by chunk, for chunks of more than one
        self._extra = 0  # tokens beyond one a chunk
        self._extra_silent = 0
        self._answer_at_us: int | None = None  # held-back text that came out with no new token
        self._gaps_taken = 1

    def add_chunk(self, at_us: int, kind: int, ids: list[Any] | None) -> None:
        """Without ids, a chunk counts as one token if it shows something."""
        tokens = int(kind != SILENT) if ids is None else len(ids)
        if not tokens:
            if kind in (CONTENT, TOOL_CALL) and self._answer_at_us is None:
                self._answer_at_us = at_us
            return
        if tokens > 1:
            self._sizes[len(self.at_us)] = tokens
            self._extra += tokens - 1
            self._extra_silent += (tokens - 1) * (kind == SILENT)
        self.at_us.append(at_us)
        self.kinds.append(kind)
        self._keep(ids)

    def add_untimed(self, ids: list[Any] | None) -> None:
        self._extra += len(ids or ())
        self._keep(ids)

    def _keep(self, ids: list[Any] | None) -> None:
        try:
            self.ids.fromlist(ids or [])
        except (TypeError, OverflowError):
            return  # counted but not kept, which marks the ids as incomplete

    @property
    def tokens(self) -> int:
        return len(self.at_us) + self._extra

    @property
    def silent_tokens(self) -> int:
        return self.kinds.count(SILENT) + self._extra_silent

    def answer_times_us(self) -> list[int]:
        """When content and tool calls each first showed. The earliest is the first answer."""
        firsts = (self.kinds.find(CONTENT), self.kinds.find(TOOL_CALL))
        times = [self.at_us[first] for first in firsts if first >= 0]
        return times if self._answer_at_us is None else [*times, self._answer_at_us]

    def take_gaps_us(self) -> Iterator[float]:
        """The inter-token samples since the last call: k of g / k for k tokens after a gap g."""
        start, end = self._gaps_taken, len(self.at_us)
        self._gaps_taken = max(start, end)
        gaps = map(sub, self.at_us[start:end], self.at_us[start - 1 : end])
        if not self._sizes:
            return gaps
        sizes = (self._sizes.get(chunk, 1) for chunk in range(start, end))
        return (gap / k for gap, k in zip(gaps, sizes, strict=True) for _ in range(k))

    def describe(self, choice: Choice) -> None:
        """Copy the chunks into a record's choice."""
        choice.chunk_at_us = self.at_us.tolist()
        choice.chunk_tokens = [1] * len(self.at_us)
        for chunk, tokens in self._sizes.items():
            choice.chunk_tokens[chunk] = tokens
        choice.chunk_kinds = self.kinds.decode()
        choice.token_ids = self.ids.tolist() or None
