"""The proxy's own errors, in the shape that each API's SDK raises on, and the engine's."""

import json
from typing import NamedTuple

from everytoken.wire.request import MESSAGES, RESPONSES

# For --max-num-queued-reqs and -tokens. An engine that has faulted gives the same status and type.
_VLLM_IS_FULL = (b"busy and cannot accept new requests", b"reached its prefill token backlog limit")


def says_overloaded(error: bytes) -> bool:
    return any(words in error for words in _VLLM_IS_FULL)


class Opening(NamedTuple):
    """What a stream of /v1/responses has said of itself, and its failure must repeat."""

    id: str | None = None
    created_at: int | None = None
    model: str | None = None
    next_number: int = 0


def _json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _error(status: int, message: str) -> dict[str, object]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


def error_body(endpoint: str, status: int, message: str) -> bytes:
    return _json(_error(status, message) | ({"type": "error"} if endpoint == MESSAGES else {}))


def error_events(endpoint: str, status: int, message: str, opening: Opening) -> bytes:
    """The end of a stream that broke after its headers were sent."""
    if endpoint == MESSAGES:
        return b"event: error\ndata: %b\n\n" % error_body(MESSAGES, status, message)
    if endpoint != RESPONSES:
        return b"data: %b\n\n" % error_body(endpoint, status, message)
    # OpenAI's SDK raises on the first. Codex passes over it, and takes the cause from the second.
    cause = {"code": "server_error", "message": message}
    error = {"type": "error", **cause, "param": None, **_error(status, message)}
    response = {"id": opening.id, "object": "response", "created_at": opening.created_at}
    failed: dict[str, object] = {**response, "model": opening.model, "status": "failed"}
    failed |= {"output": [], "error": cause}
    events: list[dict[str, object]] = [error, {"type": "response.failed", "response": failed}]
    return b"".join(
        b"event: %b\ndata: %b\n\n" % (name, _json({**event, "sequence_number": number}))
        for number, (name, event) in enumerate(
            zip((b"error", b"response.failed"), events, strict=True), opening.next_number
        )
    )
