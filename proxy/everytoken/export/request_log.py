"""One JSON line per request on stderr. It holds no text, no query string and no key."""

import contextlib
import os
import threading
import time
from collections import deque

import msgspec

from everytoken.meter.record import Outcome, Record

_STDERR = 2
_MAX_WAITING_LINES = 20_000
_PAUSE_S = 0.05


class RequestLog:
    """A thread does the writing, so a pipe that nobody reads costs old lines and no latency."""

    def __init__(self) -> None:
        self._lines: deque[dict[str, object]] = deque(maxlen=_MAX_WAITING_LINES)
        self._has_lines = threading.Event()
        self._is_closing = False
        self._thread = threading.Thread(target=self._run, name="request-log", daemon=True)
        self._thread.start()

    def forwarded(
        self,
        request_id: str,
        method: str,
        path: str,
        status: int | None,
        outcome: Outcome | None,
        duration_s: float,
        error: str | None,
        **more: object,
    ) -> None:
        line = {"time": round(time.time(), 3), "request_id": request_id, "method": method}
        line |= {"path": path[:128], "status": status, "outcome": outcome, "duration_s": duration_s}
        self._lines.append({**line, **more, "error": error})
        if not self._has_lines.is_set():
            self._has_lines.set()

    def measured(self, record: Record, error: str | None) -> None:
        self.forwarded(
            record.id,
            "POST",
            record.endpoint,
            record.status,
            record.outcome,
            record.duration_s,
            error,
            model=record.model,
            ttft_s=record.ttft_s,
            prompt_tokens=record.prompt_tokens,
            output_tokens=record.output_tokens,
            count_source=record.count_source,
        )

    def close(self) -> None:
        self._is_closing = True
        self._has_lines.set()
        self._thread.join(timeout=2)

    def _run(self) -> None:
        encoder = msgspec.json.Encoder()
        while self._lines or not self._is_closing:
            self._has_lines.wait()
            time.sleep(_PAUSE_S)  # gather a batch, rather than take the GIL for every line
            if not self._is_closing:
                self._has_lines.clear()
            batch = [self._lines.popleft() for _ in range(len(self._lines))]
            data = memoryview(encoder.encode_lines(batch))
            with contextlib.suppress(OSError):
                while data:
                    data = data[os.write(_STDERR, data) :]
