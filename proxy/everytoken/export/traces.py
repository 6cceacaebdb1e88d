"""One JSON line for each request, written by a thread so that the disk never delays a token."""

import contextlib
import logging
import threading
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace
from prometheus_client import CollectorRegistry, Counter

from everytoken.errors import UserError
from everytoken.export.traces_folder import TraceFolder
from everytoken.meter.observer import Observer
from everytoken.meter.record import Record

DEFAULT_MAX_BYTES = 1 << 30

_QUEUE_BYTES = 32 << 20
# Every wake of the thread contends for the interpreter's lock, so lines are written in batches.
_BATCH_S = 0.1
_CLOSE_S = 10.0
_WARN_EVERY_S = 60.0

_log = logging.getLogger(__name__)


class TraceWriter(Observer):
    def __init__(
        self,
        directory: Path,
        *,
        keep_ids: bool,
        max_bytes: int = DEFAULT_MAX_BYTES,
        registry: CollectorRegistry,
    ) -> None:
        if max_bytes <= 0:
            raise UserError(f"the cap on trace files must be above 0 bytes, not {max_bytes}")
        self._folder = TraceFolder(directory, max_bytes)
        self._keep_ids = keep_ids
        self._max_bytes = max_bytes
        self._written = Counter(
            "everytoken_traces_written_total", "Traces written to a file.", registry=registry
        )
        self._dropped = Counter(
            "everytoken_traces_dropped_total",
            "Traces lost to a full, slow or failing disk.",
            registry=registry,
        )
        self._lock = threading.Lock()
        self._lines: list[bytes] = []
        self._queued_bytes = 0
        self._warn_at = 0.0
        self._wake = threading.Event()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="traces", daemon=True)
        self._thread.start()

    def ended(self, record: Record) -> None:
        if not self._keep_ids:
            record = replace(record, choices=[replace(c, token_ids=None) for c in record.choices])
        # Encoding holds the interpreter's lock on any thread, and a line is the smaller to queue.
        line = msgspec.json.encode(record) + b"\n"
        if len(line) > self._max_bytes:
            return self._drop(1, f"a trace is larger than the cap of {self._max_bytes} bytes")
        with self._lock:
            if accepted := self._queued_bytes < _QUEUE_BYTES and not self._closing.is_set():
                self._lines.append(line)
                self._queued_bytes += len(line)
        if not accepted:
            self._drop(1, "the proxy is stopping" if self._closing.is_set() else "the disk is slow")
        elif not self._wake.is_set():
            self._wake.set()

    def close(self) -> None:
        self._closing.set()
        self._wake.set()
        self._thread.join(_CLOSE_S)
        if self._thread.is_alive():
            _log.warning("gave up waiting for the last traces to reach %s", self._folder.directory)

    def _run(self) -> None:
        while not self._closing.is_set():
            self._wake.wait()
            self._wake.clear()
            self._flush()
            self._closing.wait(_BATCH_S)
        self._flush()
        with contextlib.suppress(OSError):
            self._folder.close()

    def _flush(self) -> None:
        with self._lock:
            lines, self._lines, self._queued_bytes = self._lines, [], 0
        done = 0
        try:
            while done < len(lines):
                count = self._folder.append(lines, done)
                self._written.inc(count)
                done += count
        except OSError as error:
            self._drop(len(lines) - done, error.strerror or str(error))

    def _drop(self, count: int, cause: str) -> None:
        self._dropped.inc(count)
        if time.monotonic() >= self._warn_at:
            self._warn_at = time.monotonic() + _WARN_EVERY_S
            _log.warning("dropping traces for %s: %s", self._folder.directory, cause)
