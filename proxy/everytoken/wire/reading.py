"""What one event or response says, in terms that are the same for every engine."""

from array import array
from typing import Any

import msgspec

# What a chunk showed. The letters are stored in traces.
CONTENT, REASONING, TOOL_CALL, SILENT = b"crts"

# What is measured of one request. Tokens beyond these are counted, and the client gets them all.
MAX_CHOICES = 4096
MAX_KEPT_TOKENS = 1 << 20  # freeing their record is one step, of about 20 ns a token
MAX_SAID_BYTES = 1 << 20  # of one event's words, and of all an answer's tool calls

Json = dict[str, Any]


class Ids(msgspec.Struct, gc=False):
    tokens: int
    values: "array[int] | None"  # None if they are not ids, or too many to keep


class Piece(msgspec.Struct, gc=False):
    """One choice's part of an event."""

    choice: int
    kind: int
    ids: Ids | None = None
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    characters: int = 0  # of text or reasoning


class Said(msgspec.Struct, gc=False):
    """Words that an event adds to a choice's text, to its reasoning, or to a call's arguments."""

    choice: int
    kind: int
    text: str
    call: int = 0  # which of the choice's calls
    name: str = ""
    is_restated: bool = False  # the whole call once more, and no addition


class Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    per_choice: bool = False  # one of several, to be added up


class Reading(msgspec.Struct, gc=False):
    pieces: tuple[Piece, ...] = ()
    usage: Usage | None = None
    model: str | None = None
    failed: bool = False
    last: bool = False
    queue_s: float | None = None
    has_choices: bool = True  # False for an answer that leaves open whether it is whole
    is_partial: bool = False  # it holds more than is measured
    hands_nothing_over: bool = False  # the engine says that no other can go on from its cache
    finding: object | None = None  # what a lens found
    said: tuple[Said, ...] | None = ()  # None if its words were lost


def object_in(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def list_in(value: Any) -> list[Any] | None:
    return value if isinstance(value, list) else None


def text_in(value: Any) -> str | None:
    return value if isinstance(value, str) and value else None


def count_in(value: Any) -> int | None:
    """A count in any spelling that an engine might give it: 7, 7.0, 7e0 or "7"."""
    if value is None or isinstance(value, bool):
        return None
    try:
        count = int(float(value))
    except (TypeError, ValueError, OverflowError):
        return None
    return count if 0 <= count < 2**31 else None


def name_in(value: Any, limit: int = 256) -> str | None:
    """Text that is fit to be kept: short, and valid Unicode."""
    return text[:limit].encode(errors="replace").decode() if (text := text_in(value)) else None


def ids_in(value: Any) -> Ids | None:
    if not isinstance(value, list):
        return None
    try:
        return Ids(len(value), array("i", value) if len(value) <= MAX_KEPT_TOKENS else None)
    except (TypeError, OverflowError):
        return Ids(len(value), None)


def usage_in(value: Any, prompt_key: str, output_key: str) -> Usage | None:
    if not value or not isinstance(value, dict):
        return None
    cached = object_in(value.get(f"{prompt_key}_details")).get("cached_tokens")
    details = object_in(value.get(f"{output_key}_details")) or value
    return Usage(
        prompt_tokens=count_in(value.get(prompt_key)),
        output_tokens=count_in(value.get(output_key)),
        cached_tokens=count_in(cached),
        reasoning_tokens=count_in(details.get("reasoning_tokens")),
    )


def queue_s_in(answer: Json) -> float | None:
    """vLLM gives it from 0.35, under --enable-per-request-metrics."""
    queue_ms = object_in(answer.get("metrics")).get("queue_time_ms")
    return queue_ms / 1000 if isinstance(queue_ms, int | float) and 0 <= queue_ms < 1e12 else None
