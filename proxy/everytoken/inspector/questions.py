"""What the page may ask. The proxy imports this, so it brings neither Polars nor NumPy."""

import re
from math import inf
from typing import Annotated, Literal

import msgspec

# vLLM names an answer after its request.
_ANSWER_ID = re.compile(r"(?:chatcmpl|cmpl)-(.+)")
_Time = Annotated[float, msgspec.Meta(gt=-1e11, lt=1e11)]

Topic = Literal["requests", "period", "story"]


class Asked(msgspec.Struct, frozen=True, kw_only=True):
    """The page's view. A request is named by its id and arrival, or else is the id's latest."""

    since: _Time | None = None
    until: _Time | None = None
    tenant: str = ""
    outcome: str = ""  # an outcome, `open` or `not ok`
    search: Annotated[str, msgspec.Meta(max_length=500)] = ""
    order: Literal["newest", "duration", "ttft", "tpot"] = "newest"
    skip: Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)] = 0
    request: str = ""
    at: _Time | None = None

    @property
    def period(self) -> tuple[float, float]:
        return -inf if self.since is None else self.since, inf if self.until is None else self.until


class Question(msgspec.Struct):
    """To the process that mirrors a proxy's store. The counts are of the newest that it keeps."""

    topic: Topic
    asked: Asked
    requests: int
    timed_requests: int
    frames: int


# Each line to that process begins with one of these.
ENDED, OPEN, STEPS, QUESTION = b"e", b"o", b"s", b"?"


class UnavailableError(Exception):
    """The message is shown on the page."""


def ids_meant(text: str) -> list[str]:
    """The request ids that pasted text may stand for, the likeliest first."""
    bare = text.strip().strip("\"'")
    named = _ANSWER_ID.fullmatch(bare)
    return list(dict.fromkeys([text, bare, *(named.groups() if named else ())]))
