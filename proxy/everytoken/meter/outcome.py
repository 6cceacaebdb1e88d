"""How a request ended. This is the one place that decides it; all others only gather evidence."""

from typing import Literal, NamedTuple

Outcome = Literal[
    "ok", "client_error", "engine_error", "truncated", "cancelled", "timeout", "rejected"
]
Error = Literal[
    "engine_refused",
    "engine_failed",
    "engine_unreachable",
    "engine_unanswered",
    "error_event",
    "answer_too_large",
    "proxy_fault",
    "cut_off",
    "unfinished",
    "aborted",
    "drain_timeout",
    "client_left",
    "connect_timeout",
    "upload_timeout",
    "engine_timeout",
    "body_too_large",
    "body_too_deep",
    "websocket",
    "too_many_streams",
    "too_many_connections",
    "too_many_bytes",
    "out_of_descriptors",
    "draining",
    "engine_overloaded",
]

# Each error's outcome, and the status that the proxy gives when it has to tell the client.
_ERRORS: dict[Error, tuple[Outcome, int]] = {
    "engine_refused": ("client_error", 400),
    "engine_failed": ("engine_error", 502),
    "engine_unreachable": ("engine_error", 502),
    "engine_unanswered": ("engine_error", 502),
    "error_event": ("engine_error", 502),
    "answer_too_large": ("engine_error", 502),
    "proxy_fault": ("engine_error", 502),
    "cut_off": ("truncated", 502),
    "unfinished": ("truncated", 502),
    "aborted": ("truncated", 502),
    "drain_timeout": ("truncated", 503),
    "client_left": ("cancelled", 499),
    "connect_timeout": ("timeout", 504),
    "upload_timeout": ("timeout", 408),
    "engine_timeout": ("timeout", 504),
    "body_too_large": ("rejected", 413),
    "body_too_deep": ("rejected", 400),
    "websocket": ("rejected", 426),
    "too_many_streams": ("rejected", 503),
    "too_many_connections": ("rejected", 503),
    "too_many_bytes": ("rejected", 503),
    "out_of_descriptors": ("rejected", 503),
    "draining": ("rejected", 503),
    "engine_overloaded": ("rejected", 503),
}
# The finish reasons by which an engine says that it gave up.
_ERROR_OF_FINISH: dict[str, Error] = {
    "error": "error_event",
    "abort": "aborted",  # vLLM and SGLang
    "server_interrupted": "aborted",  # SGLang
    "recover_stop": "aborted",  # FastDeploy
    "cancelled": "aborted",  # TensorRT-LLM, and the Responses API
}


class Evidence(NamedTuple):
    """What was seen of a request by its end."""

    failure: Error | None = None  # what stopped the relay
    engine_status: int | None = None
    has_error_event: bool = False
    finish_reasons: frozenset[str] = frozenset()
    is_whole: bool = False  # every choice of every prompt ended
    has_last_event: bool = False  # the engine said that nothing follows
    is_delivered: bool = False  # all of the answer has gone out to the client


def decide(evidence: Evidence) -> Error | None:
    """Why the request did not end `ok`, or None if it did."""
    if evidence.failure == "engine_overloaded":  # whether by its status or by an error event
        return evidence.failure
    if evidence.has_error_event:
        return "error_event"
    for reason, error in _ERROR_OF_FINISH.items():
        if reason in evidence.finish_reasons:
            return error
    failure = evidence.failure
    # A client may leave once it has every choice, and nothing is lost after the last event.
    is_harmless = evidence.has_last_event or (failure == "client_left" and evidence.is_whole)
    if failure and not is_harmless:
        return failure
    if (evidence.engine_status or 0) >= 400:
        return "engine_refused" if (evidence.engine_status or 0) < 500 else "engine_failed"
    if not evidence.is_whole:
        return "unfinished"
    return None if evidence.is_delivered else failure or "client_left"


def outcome_of(error: Error | None) -> Outcome:
    return _ERRORS[error][0] if error else "ok"


def status_of(error: Error) -> int:
    return _ERRORS[error][1]
