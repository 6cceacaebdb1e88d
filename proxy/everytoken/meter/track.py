"""One choice's chunks, in plain arrays: 17 bytes a token."""

from array import array
from collections.abc import Iterator
from typing import Any

from everytoken.meter.answer import Words
from everytoken.meter.record import Choice
from everytoken.wire.reading import CONTENT, SILENT, TOOL_CALL, Piece

_CHUNKS_A_STEP = 1 << 15
_ONE = array("i", [1])


class Track:
    """A chunk of one token with its id is one append to each of the four arrays."""

    __slots__ = (
        "_answer_at_us",
        "at_us",
        "extra",
        "extra_silent",
        "finish_reason",
        "first_characters",
        "ids",
        "ids_unkept",
        "kinds",
        "sizes",
    )

    def __init__(self) -> None:
        self.at_us = array("q")
        self.kinds = bytearray()
        self.sizes = array("i")  # tokens
        self.ids = array("i")
        self.ids_unkept = 0  # counted from ids that are not in `ids`
        self.extra = 0  # tokens beyond one a chunk
        self.extra_silent = 0
        self.first_characters = 0
        self.finish_reason: str | None = None
        self._answer_at_us: int | None = None  # held-back text that came out with no new token

    def add(self, piece: Piece, at_us: int | None) -> None:
        """Without ids, a chunk is one token if it shows something. A whole answer has no time."""
        kind, ids = piece.kind, piece.ids
        tokens = ids.tokens if ids else int(kind != SILENT and at_us is not None)
        self.finish_reason = piece.finish_reason or self.finish_reason
        if ids and ids.values is not None:
            self.ids += ids.values
        elif ids:
            self.ids_unkept += tokens
        if at_us is None:
            self.extra += tokens
        elif tokens:
            if not self.at_us:
                self.first_characters = piece.characters
            self.at_us.append(at_us)
            self.kinds.append(kind)
            self.sizes.append(tokens)
            self.extra += tokens - 1
            self.extra_silent += (tokens - 1) * (kind == SILENT)
        elif kind in (CONTENT, TOOL_CALL) and self._answer_at_us is None:
            self._answer_at_us = at_us

    def add_plain(self, at_us: int, kind: int, ids: bytes) -> None:
        """A chunk of text or of none, with commas between its ids."""
        each = ids.split(b",")
        self.at_us.append(at_us)
        self.kinds.append(kind)
        self.ids.extend(map(int, each))
        self.sizes.append(tokens := len(each))
        self.extra += tokens - 1
        if kind == SILENT:
            self.extra_silent += tokens - 1

    @property
    def tokens(self) -> int:
        return len(self.at_us) + self.extra

    @property
    def has_ids(self) -> bool:
        return bool(self.ids or self.ids_unkept)

    @property
    def silent_tokens(self) -> int:
        return self.kinds.count(SILENT) + self.extra_silent

    def answer_times_us(self) -> list[int]:
        """When content and tool calls each first showed. The earliest is the first answer."""
        firsts = (self.kinds.find(CONTENT), self.kinds.find(TOOL_CALL))
        times = [self.at_us[first] for first in firsts if first >= 0]
        return times if self._answer_at_us is None else [*times, self._answer_at_us]

    def describe(self, choice: Choice) -> Iterator[None]:
        """Copy the chunks into a record's choice, in steps."""
        choice.chunk_kinds = self.kinds.decode()
        choice.token_ids = [] if self.ids else None
        for start in range(0, max(len(self.at_us), len(self.ids)), _CHUNKS_A_STEP):
            part = slice(start, start + _CHUNKS_A_STEP)
            choice.chunk_at_us += self.at_us[part].tolist()
            choice.chunk_tokens += self.sizes[part].tolist()
            if choice.token_ids is not None:
                choice.token_ids += self.ids[part].tolist()
            yield


class Backlog:
    """The first choice's plain chunks that were relayed, and are not on its track yet.

    Entering dozens at once takes a fraction of the time, since the processor's caches stay warm.
    """

    __slots__ = ("_arrived_ns", "_track", "_words", "items", "kind")

    def __init__(self, track: Track, words: Words | None, *, arrived_ns: int) -> None:
        self.items: list[Any] = []  # each chunk's time, its text as JSON spells it, and its ids
        self.kind = CONTENT  # of their texts
        self._track, self._words, self._arrived_ns = track, words, arrived_ns

    def enter(self) -> None:
        if not (items := self.items):
            return
        track, arrived_ns = self._track, self._arrived_ns
        times_us = [(at_ns - arrived_ns) // 1000 for at_ns in items[::3]]
        texts, ids = items[1::3], items[2::3]
        items.clear()
        if all(texts) and b"," not in b"".join(ids):
            track.at_us.fromlist(times_us)
            track.kinds += bytes([self.kind]) * len(ids)
            track.sizes += _ONE * len(ids)
            track.ids.fromlist(list(map(int, ids)))
        else:
            for at_us, text, own in zip(times_us, texts, ids, strict=True):
                track.add_plain(at_us, self.kind if text else SILENT, own)
        if self._words:
            for text in texts if b"\\" in (whole := b"".join(texts)) else (whole,):
                self._words.add_spelled(0, self.kind, text)
