"""One JSON line for each request, written by a thread so that the disk never delays a token."""

import threading
import time
from collections.abc import Iterator, Sequence
from math import inf
from pathlib import Path

import msgspec
from msgspec.structs import replace
from prometheus_client import CollectorRegistry, Counter
from zlib_ng.zlib_ng import crc32

from everytoken.errors import UserError
from everytoken.meter.observer import OpenRequest
from everytoken.meter.record import Choice, Record
from everytoken.store.books import Backlog
from everytoken.store.folder import STEPS, TRACES
from everytoken.store.schema import decode_head
from everytoken.store.scribe import Scribe
from everytoken.store.seal import seal, sealed
from everytoken.store.trace_files import Line, TraceFiles

DEFAULT_MAX_BYTES = 1 << 30

_QUEUE_BYTES = 32 << 20
_TOKENS_A_STEP, _BYTES_A_STEP = 1 << 15, 1 << 20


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
    line += b"]"
    crc = 0
    for start in range(0, len(line), _BYTES_A_STEP):
        crc = crc32(line[start : start + _BYTES_A_STEP], crc)
        yield
    line += seal(crc)


class TraceWriter(Scribe):
    """The usage of a trace that cannot be written goes to the ledger, as soon as that can be."""

    takes_other_routes = True

    def __init__(
        self,
        directory: Path,
        *,
        keep_ids: bool,
        max_bytes: int = DEFAULT_MAX_BYTES,
        ids_max_age_s: float | None = None,
        registry: CollectorRegistry,
    ) -> None:
        if max_bytes <= 0:
            raise UserError(f"the cap on trace files must be above 0 bytes, not {max_bytes}")
        self._files = TraceFiles(directory, max_bytes=max_bytes, on_deleted=self._deleted)
        self._keep_ids = keep_ids
        self._max_bytes = max_bytes
        self._ids_max_age_s = ids_max_age_s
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
        self._lock = threading.Lock()  # of the queues
        # Steps go first: a reader takes those of a trace that ended long ago to be on the disk.
        self._queues: dict[str, list[Line]] = {STEPS: [], TRACES: []}
        self._queued_bytes, self._queued_since = 0, inf
        super().__init__(self._files.path, Backlog(self._files.path), max_age_s=ids_max_age_s)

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
        line = self._digested.pop(record.id, None) or sealed(
            msgspec.json.encode(self._as_kept(record))
        )
        if purge := self._purges.of(record):
            self._backlog.add(record, cause="purge", purge=purge)
        elif cause := self._queue(TRACES, line, arrival=record.started_at):
            self._drop(record, cause)
        if not self._wake.is_set():
            self._wake.set()

    def put_steps(self, line: bytes) -> None:
        """A line of the engine's steps, with its newline. It never blocks."""
        if self._queue(STEPS, sealed(line)):
            self._backlog.drop("steps", 1, at=time.time())
        if not self._wake.is_set():
            self._wake.set()

    def _queue(self, kind: str, line: Line, *, arrival: float = inf) -> str | None:
        """Why it was not taken, if so."""
        if len(line) > self._max_bytes:
            return f"a trace is larger than the cap of {self._max_bytes} bytes"
        with self._lock:
            if self._closing.is_set():
                return "the proxy is stopping"
            if self._queued_bytes >= _QUEUE_BYTES:
                return "the disk is slow"
            self._queues[kind].append(line)
            self._queued_bytes += len(line)
            self._queued_since = min(self._queued_since, arrival)
            self.unwritten_since = min(self.unwritten_since, arrival)
        return None

    def _close_files(self) -> None:
        self._files.close()

    def _expire(self) -> None:
        self._files.expire_ids(self._ids_max_age_s or 0)

    def _flush(self) -> None:
        with self._lock:
            queues, self._queues, self._queued_bytes = self._queues, {STEPS: [], TRACES: []}, 0
            self._queued_since = inf
        for kind, lines in queues.items():
            done = 0
            try:
                while done < len(lines):
                    count = self._files.append(kind, lines, done)
                    self._written.inc(count if kind == TRACES else 0)
                    done += count
            except OSError as error:
                self._drop_lines(kind, lines[done:], error.strerror or str(error))
        try:
            self._backlog.enter()
            self.is_behind = False
        except OSError:
            self.is_behind = True
        with self._lock:
            self.unwritten_since = self._queued_since

    def _drop_lines(self, kind: str, lines: Sequence[Line], cause: str) -> None:
        if kind == STEPS:
            return self._backlog.drop("steps", len(lines), at=time.time())
        for line in lines:
            self._drop(decode_head(line), cause)

    def _drop(self, record: Record, cause: str) -> None:
        self._backlog.add(record, cause="dropped")
        self._warn(f"dropping traces for {self._folder}: {cause}")
        self._dropped.inc()

    def _deleted(self, traces: int) -> None:
        self._deletions.inc(traces)
        cap = f"{self._max_bytes} bytes (--trace-max-bytes); their usage is kept"
        what = f"deleting the oldest traces in {self._folder}, to stay under {cap}"
        self._warn(what, every_s=3600)
