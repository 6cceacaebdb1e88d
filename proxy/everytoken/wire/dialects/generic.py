"""Engines that give no ids: llama.cpp, Ollama, TensorRT-LLM and any other of OpenAI's format."""

from everytoken.wire.reading import (
    CONTENT,
    REASONING,
    SILENT,
    TOOL_CALL,
    Json,
    Piece,
    Usage,
    count_in,
    name_in,
    object_in,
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
    cached = count_in(timings.get("cache_n"))
    return Usage(prompt + (cached or 0), output, cached_tokens=cached)


class Dialect:
    """The OpenAI format, which the other dialects extend."""

    name: str | None = None  # of the engine
    checks_model = False  # whether the engine refuses a model that it does not serve
    honours_n = True

    def wrote(self, event: Json, choices: list[Json]) -> bool:
        return True

    def kind(self, body: Json) -> int:
        if body.get("tool_calls") or body.get("function_call"):
            return TOOL_CALL
        if body.get("content") or body.get("text") or body.get("refusal") or body.get("audio"):
            return CONTENT
        return REASONING if body.get("reasoning") or body.get("reasoning_content") else SILENT

    def piece(self, event: Json, choice: Json, *, echo: bool) -> Piece:
        body = body_of(choice)
        text = body.get("content") or body.get("text")
        text = text or body.get("reasoning") or body.get("reasoning_content")
        return Piece(
            choice=count_in(choice.get("index")) or 0,
            kind=self.kind(body),
            finish_reason=name_in(choice.get("finish_reason"), 64),
            characters=len(text) if isinstance(text, str) else 0,
        )

    def usage(self, event: Json, *, streamed: bool) -> Usage | None:
        usage = usage_in(event.get("usage"), "prompt_tokens", "completion_tokens")
        return usage or _timings_of(event)

    def without_ids(self, text: bytes, event: Json, choices: list[Json]) -> bytes | None:
        """The event as it is without `return_token_ids`, or None if it is then not sent."""
        return text

    def with_ids(self, text: bytes, choices: list[Json]) -> bytes:
        """The event for a client that wants ids."""
        return text


class Ollama(Dialect):
    name = "ollama"
    checks_model = True
    honours_n = False

    def wrote(self, event: Json, choices: list[Json]) -> bool:
        return event.get("system_fingerprint") == "fp_ollama"
