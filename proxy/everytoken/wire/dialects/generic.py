"""Engines that give no ids: llama.cpp, SGLang and any other OpenAI-compatible server."""

from everytoken.wire.reading import (
    CONTENT,
    REASONING,
    SILENT,
    TOOL_CALL,
    Json,
    Piece,
    Usage,
    count_in,
    object_in,
    text_in,
    usage_in,
)


def body_of(choice: Json) -> Json:
    """Where a choice keeps its text: chat has a delta or a message, completions have neither."""
    return object_in(choice.get("delta") or choice.get("message") or choice)


def _timings_of(event: Json) -> Usage | None:
    """llama.cpp's own counts, which it sends unasked."""
    timings = object_in(event.get("timings"))
    prompt, output = count_in(timings.get("prompt_n")), count_in(timings.get("predicted_n"))
    if prompt is None or output is None:
        return None
    return Usage(prompt + (count_in(timings.get("cache_n")) or 0), output)


class Dialect:
    """The OpenAI format, which the other dialects extend."""

    checks_model = False  # whether the engine refuses a model that it does not serve

    def wrote(self, event: Json, choices: list[Json]) -> bool:
        return True

    def kind(self, body: Json) -> int:
        if body.get("tool_calls") or body.get("function_call"):
            return TOOL_CALL
        if body.get("content") or body.get("text") or body.get("refusal") or body.get("audio"):
            return CONTENT
        return REASONING if body.get("reasoning") or body.get("reasoning_content") else SILENT

    def piece(self, event: Json, choice: Json, *, echo: bool) -> Piece:
        index = count_in(choice.get("index")) or 0
        return Piece(index, self.kind(body_of(choice)), None, text_in(choice.get("finish_reason")))

    def usage(self, event: Json, *, streamed: bool) -> Usage | None:
        usage = usage_in(event.get("usage"), "prompt_tokens", "completion_tokens")
        return usage or _timings_of(event)

    def without_ids(self, text: bytes, event: Json, choices: list[Json]) -> bytes | None:
        """The event as it is without `return_token_ids`, or None if it is then not sent."""
        return text

    def with_ids(self, text: bytes, choices: list[Json]) -> bytes:
        """The event for a client that wants ids."""
        return text
