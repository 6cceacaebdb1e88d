"""One JSON line for each request, written by a thread so that the disk never delays a token."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace
from prometheus_client import CollectorRegistry, Counter

from everytoken.errors import UserError
from everytoken.export.traces_folder import TraceFolder
from everytoken.meter.observer import Observer, OpenRequest
from everytoken.meter.record import Choice, Record

DEFAULT_MAX_BYTES = 1 << 30

_QUEUE_BYTES = 32 << 20
# Every wake of the thread contends for the interpreter's lock, so lines are written in batches.
_BATCH_S = 0.1
_CLOSE_S = 10.0
_WARN_EVERY_S = 60.0
_TELL_OF_DELETING_EVERY_S = 3600.0
_TOKENS_A_STEP = 1 << 15

_log = logging.getLogger(__name__)


def _encode_in_steps(record: Record, line: bytearray) -> Iterator[None]:
    """The JSON that one call would give, which for a million tokens would take 50 ms."""
    line += msgspec.json.encode(replace(record, choices=[])).removesuffix(b"]}")
    for place, choice in enumerate(record.choices):
        for number, name in enumerate(Choice.__struct_fields__):
            value = getattr(choice, name)
            line += b'%b"%b":' % (b"," if number else b",{" if place else b"{", name.encode())
            if not isinstance(value, list):
                line += msgspec.json.encode(value)
                continue
            line += b"["
            for start in range(0, len(value), _TOKENS_A_STEP):
                part = msgspec.json.encode(value[start : start + _TOKENS_A_STEP])[1:-1]
                line += b"," + part if start else part
                yield
            line += b"]"
        line += b"}"
        yield
    line += b"]}\n"


class TraceWriter(Observer):
    takes_other_routes = True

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
        self._folder = TraceFolder(directory, max_bytes, on_deleted=self._deleted)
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
        self._deletions = Counter(
            "everytoken_traces_deleted_total",
            "Traces deleted to stay under --trace-max-bytes.",
            registry=registry,
        )
        self._digested: dict[str, bytearray] = {}
        self._lock = threading.Lock()
        self._lines: list[bytes | bytearray] = []
        self._queued_bytes = 0
        self._warn_at = self._tell_of_deleting_at = 0.0
        self._wake = threading.Event()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="traces", daemon=True)
        self._thread.start()

    def _as_kept(self, record: Record) -> Record:
        if self._keep_ids:
            return record
        return replace(record, choices=[replace(c, token_ids=None) for c in record.choices])

    def digest(self, request: OpenRequest, record: Record) -> Iterator[None]:
        if record.output_tokens > _TOKENS_A_STEP:
            line = bytearray()
            yield from _encode_in_steps(self._as_kept(record), line)
            self._digested[record.id] = line

    def ended(self, record: Record) -> None:
        # Encoding holds the interpreter's lock on any thread, and a line is the smaller to queue.
        line = self._digested.pop(record.id, None) or (
            msgspec.json.encode(self._as_kept(record)) + b"\n"
        )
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

    def _deleted(self, traces: int) -> None:
        self._deletions.inc(traces)
        if time.monotonic() >= self._tell_of_deleting_at:
            self._tell_of_deleting_at = time.monotonic() + _TELL_OF_DELETING_EVERY_S
            _log.warning(
                "deleting the oldest traces in %s, to stay under %d bytes (--trace-max-bytes)",
                self._folder.directory,
                self._max_bytes,
            )
