"""What one event or response says, in terms that are the same for every engine."""

from typing import Any, NamedTuple

# What a chunk showed. The letters are stored in traces.
CONTENT, REASONING, TOOL_CALL, SILENT = b"crts"

Json = dict[str, Any]


class Piece(NamedTuple):
    """One choice's part of an event."""

    choice: int
    kind: int
    ids: list[Any] | None = None
    finish_reason: str | None = None
    prompt_tokens: int | None = None


class Usage(NamedTuple):
    prompt_tokens: int | None
    output_tokens: int | None
    per_choice: bool = False  # one of several, to be added up


class Reading(NamedTuple):
    pieces: tuple[Piece, ...] = ()
    usage: Usage | None = None
    model: str | None = None
    failed: bool = False
    last: bool = False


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


def usage_in(value: Any, prompt_key: str, output_key: str) -> Usage | None:
    if not value or not isinstance(value, dict):
        return None
    return Usage(count_in(value.get(prompt_key)), count_in(value.get(output_key)))
