"""The proxy's own errors, in the shape that each API's SDK raises on."""

import json

from everytoken.wire.request import MESSAGES, RESPONSES


def error_body(endpoint: str, status: int, message: str) -> bytes:
    kind = "invalid_request_error" if status < 500 else "server_error"
    body: dict[str, object] = {
        "error": {"message": message, "type": kind, "param": None, "code": status}
    }
    if endpoint == MESSAGES:
        body["type"] = "error"
    return json.dumps(body, separators=(",", ":")).encode()


def error_event(endpoint: str, status: int, message: str) -> bytes:
    """The last event of a stream that broke after its headers were sent."""
    if endpoint in (MESSAGES, RESPONSES):  # both name their events, and give them a `type`
        return b"event: error\ndata: %b\n\n" % error_body(MESSAGES, status, message)
    return b"data: %b\n\n" % error_body(endpoint, status, message)
