"""One JSON line per request. It holds no text, no query string and no key."""

from collections.abc import Callable

import msgspec

from everytoken.export.safe_text import escaped
from everytoken.meter.record import Record

_encode = msgspec.json.Encoder().encode


class RequestLog:
    def __init__(self, write: Callable[[bytes], None]) -> None:
        """`write` must not block."""
        self._write = write

    def forwarded(self, method: str, record: Record, cause: str | None, **more: object) -> None:
        """`cause` is the proxy's own message, if it had one."""
        line = {
            "time": round(record.started_at + record.duration_s, 3),
            "request_id": record.id,
            "method": method,
            "path": record.endpoint[:128],
            "status": record.status,
            "outcome": record.outcome,
            "duration_s": record.duration_s,
            **more,
            "error": cause,
            "error_code": record.error,
        }
        whose = {"tenant": record.tenant, "session": record.session, "labels": record.labels}
        text = _encode(line | {key: value for key, value in whose.items() if value}).decode()
        self._write(escaped(text).encode() + b"\n")

    def measured(self, record: Record, cause: str | None) -> None:
        self.forwarded(
            "POST",
            record,
            cause,
            model=record.model,
            ttft_s=record.ttft_s,
            prompt_tokens=record.prompt_tokens,
            cached_tokens=record.cached_tokens,
            output_tokens=record.output_tokens,
            count_source=record.count_source,
        )
