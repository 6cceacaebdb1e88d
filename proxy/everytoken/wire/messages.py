"""Anthropic's Messages API. It gives no ids, so its counts come from `usage`."""

from everytoken.wire.reading import (
    CONTENT,
    REASONING,
    SILENT,
    TOOL_CALL,
    Json,
    Piece,
    Reading,
    count_in,
    name_in,
    object_in,
    text_in,
    usage_in,
)

_KIND_OF_FIELD = {"text": CONTENT, "thinking": REASONING, "partial_json": TOOL_CALL}
_CACHED = ("cache_read_input_tokens", "cache_creation_input_tokens")  # apart from `input_tokens`


def read(event: Json) -> Reading:
    """Read one event of a stream, or a whole response."""
    name = event.get("type")
    if name in ("content_block_start", "content_block_delta"):
        block = object_in(event.get("delta") or event.get("content_block"))
        for field, kind in _KIND_OF_FIELD.items():
            if text := text_in(block.get(field)):
                return Reading((Piece(0, kind, characters=len(text)),))
        return Reading((Piece(0, TOOL_CALL if block.get("name") else SILENT),))
    message = object_in(event.get("message")) or event
    reason = name_in((object_in(event.get("delta")) or message).get("stop_reason"), 64)
    usage = usage_in(message.get("usage"), "input_tokens", "output_tokens")
    if usage and usage.prompt_tokens is not None:
        cached, written = (count_in(message["usage"].get(key)) for key in _CACHED)
        usage.prompt_tokens += (cached or 0) + (written or 0)
        usage.cached_tokens = cached
    if usage and name == "message_start":  # its output count is a placeholder
        usage.output_tokens = None
    return Reading(
        pieces=(Piece(0, SILENT, finish_reason=reason),) if reason else (),
        usage=usage,
        model=name_in(message.get("model")),
        failed=name == "error" or bool(event.get("error")),
        last=name == "message_stop",
    )
