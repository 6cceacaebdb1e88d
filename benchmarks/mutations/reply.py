"""What a scripted engine is asked, and what it will answer. A mutation edits the answer."""

import random
import re
import zlib
from dataclasses import dataclass, field
from typing import Literal

_END_ID = 2


@dataclass(frozen=True, kw_only=True)
class Ask:
    route: str  # such as /v1/messages
    stream: bool
    number: int  # of the request in the traffic
    session: int
    turn: int  # from 0
    tools: tuple[str, ...]  # the names of those offered. Each needs the member `path`
    prompt_tokens: int
    max_tokens: int

    def random(self, purpose: str = "") -> random.Random:
        """The same numbers for the same request and purpose."""
        return random.Random(f"{self.number} {purpose}")


@dataclass
class Call:
    name: str
    arguments: str  # as JSON, if all is well


@dataclass(kw_only=True)
class Reply:
    """`reasoning` and `text` have a string for each token."""

    reasoning: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    finish: Literal["stop", "length", "tool_calls"] | None = "stop"  # spelled as each route does
    prompt_tokens: int = 10
    cached_tokens: int = 0
    has_usage: bool = True
    status: int = 200  # any other is sent with an error, and nothing else
    # Halfway, the connection is closed, or an error is sent, or nothing more is.
    breaks: Literal["closed", "error", "silent"] | None = None
    first_token_s: float = 0.0
    token_s: float = 0.0  # for each later one
    pauses_s: dict[int, float] = field(default_factory=dict)  # before the chunk with this number
    is_buffered: bool = False  # a stream's chunks are all held until the last is made
    _ids: list[int] | None = field(default=None, compare=False)

    def pieces(self) -> list[tuple[str, int, str]]:
        """Each token's kind (reasoning, text, name or arguments), call's number and text."""
        pieces = [("reasoning", 0, token) for token in self.reasoning]
        pieces += [("text", 0, token) for token in self.text]
        for number, call in enumerate(self.calls):
            pieces.append(("name", number, call.name))
            pieces += [("arguments", number, part) for part in tokens_of(call.arguments)]
        return pieces

    @property
    def ids(self) -> list[int]:
        if self._ids is not None:
            return self._ids
        ids = [100 + zlib.crc32(text.encode()) % 150_000 for _, _, text in self.pieces()]
        return ids if self.finish == "length" else [*ids, _END_ID]

    def keep_tokens(self) -> None:
        """Call it first, for a fault of a parser or a detokenizer: the model's ids then stay."""
        self._ids = self.ids


def tokens_of(text: str) -> list[str]:
    return re.findall(r"\s*(?:\w+|[^\w\s]+)|\s+", text)
