"""OpenAI's Responses API. Its events carry no ids, so its counts come from `usage`."""

from everytoken.wire.reading import (
    CONTENT,
    REASONING,
    SILENT,
    TOOL_CALL,
    Json,
    Piece,
    Reading,
    name_in,
    object_in,
    queue_s_in,
    text_in,
    usage_in,
)

_LAST = ("response.completed", "response.incomplete", "response.failed")
_UNFINISHED = ("in_progress", "queued")


def read(event: Json) -> Reading:
    """Read one event of a stream, or a whole response."""
    name = text_in(event.get("type")) or ""
    if name.endswith(".delta"):
        kind = CONTENT
        if "reasoning" in name:
            kind = REASONING
        elif "call" in name:
            kind = TOOL_CALL
        characters = len(text_in(event.get("delta")) or "")
        return Reading((Piece(0, kind if event.get("delta") else SILENT, characters=characters),))
    if name == "response.output_item.added" and object_in(event.get("item")).get("name"):
        return Reading((Piece(0, TOOL_CALL),))
    response = object_in(event.get("response")) if name else event
    status = name_in(response.get("status"), 64)
    finished = status is not None and status not in _UNFINISHED
    if name in _LAST and not finished:  # the event's name says what its response leaves out
        status, finished = name.removeprefix("response."), True
    return Reading(
        pieces=(Piece(0, SILENT, finish_reason=status),) if finished else (),
        usage=usage_in(response.get("usage"), "input_tokens", "output_tokens"),
        model=name_in(response.get("model")),
        failed=name == "error" or status == "failed" or bool(event.get("error")),
        last=name in _LAST,
        queue_s=queue_s_in(response),
        has_choices=status not in _UNFINISHED,  # a background one is answered before it has begun
    )
