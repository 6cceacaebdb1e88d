"""The observer behind `--capture`. A thread hashes, compresses and writes, so no token waits."""

import logging
import threading
import time
from collections import OrderedDict, deque
from pathlib import Path
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter

from everytoken.capture.admission import Admission
from everytoken.capture.lens import CaptureLens
from everytoken.capture.store import Store
from everytoken.capture.witness import CaptureWitness
from everytoken.meter.observer import Headers, Observer, OpenRequest, Purge, Purges
from everytoken.meter.record import Record
from everytoken.store.captures.format import FOLDER, Content, Entry, Mode
from everytoken.store.folder import NoRoomError

_HELD_BYTES = 256 << 20  # by open requests and the queue together
_LARGEST_PART_BYTES = 16 << 20  # parsing a body holds the interpreter's lock
_QUEUED_BYTES_PER_TOKEN = 100  # a record's lists
_MOST_QUEUED = 20_000
_MOST_SESSIONS = 100_000
_BATCH_S = 0.25  # every wake of the thread contends for the interpreter's lock
_CLOSE_S = 10.0
_RETRY_S = 1.0
_WARN_EVERY_S = 60.0
_TELL_OF_DELETING_EVERY_S = 3600.0
_DROPS = {
    "memory": "a request is too large, or too many are open or waiting for the disk",
    "cap": "a request does not fit under --capture-max-bytes",
    "disk": "the disk failed",
}

_log = logging.getLogger(__name__)


class _Ended(NamedTuple):
    entry: Entry
    record: Record | None  # None once dropped, since it is what takes the memory
    witness: CaptureWitness


class Recorder(Observer):
    waits_for_engine = False

    def __init__(
        self,
        trace_dir: Path,
        *,
        mode: Mode,
        logprobs: bool,
        max_bytes: int,
        max_age_s: float | None,
        secret: bytes,
        tenant_source: str | None = None,
        registry: CollectorRegistry,
    ) -> None:
        folder = trace_dir / FOLDER
        self._store = Store(folder, max_bytes=max_bytes, max_age_s=max_age_s)
        self._expire_every_s = max_age_s and min(60.0, max_age_s / 8)
        self._mode = mode
        self._lens = CaptureLens(wants_logprobs=logprobs)
        self._secret = secret
        self._tenant_source = tenant_source
        self._admission = Admission()
        self._purges = Purges()
        self._writing = threading.Lock()
        self._written = Counter(
            "everytoken_captures_written_total", "Requests captured.", registry=registry
        )
        self._dropped = Counter(
            "everytoken_captures_dropped_total",
            "Requests whose content was not captured.",
            ["reason"],
            registry=registry,
        )
        self._deleted = Counter(
            "everytoken_captures_deleted_bytes_total",
            "Capture files deleted for the cap or for their age.",
            ["reason"],
            registry=registry,
        )
        for reason in _DROPS:
            self._dropped.labels(reason)
        self._count_deleted()
        self._witnesses: dict[str, CaptureWitness] = {}
        self._turns: OrderedDict[tuple[str | None, str], int] = OrderedDict()
        self._queue: deque[_Ended] = deque()
        self._reserved_bytes = 0  # only the loop adds to this,
        self._released_bytes = 0  # and only the thread to this
        self._warn_at = self._tell_of_deleting_at = self._expire_at = 0.0
        self._wake = threading.Event()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="capture", daemon=True)
        self._thread.start()

    def opened(self, request: OpenRequest, headers: Headers) -> None:
        witness = CaptureWitness(
            self._lens, headers, full=self._mode == "full", reserve=self._reserve
        )
        request.facts.witness = self._witnesses[request.id] = witness

    def ended(self, record: Record) -> None:
        if (witness := self._witnesses.pop(record.id, None)) is None:
            return
        if self._purges.of(record) or not self._admission.admits(record, witness.key):
            self._reserved_bytes -= witness.held_bytes
            return
        turn = self._next_turn(record)
        if len(self._queue) >= _MOST_QUEUED or self._closing.is_set():
            self._reserved_bytes -= witness.held_bytes
            return self._drop("memory", lost_at=record.started_at)
        is_kept = witness.holds(min(record.output_tokens, 100_000) * _QUEUED_BYTES_PER_TOKEN)
        is_alias = record.status == 200 and witness.asked_model != record.model
        entry = Entry(
            id=record.id,
            started_at=record.started_at,
            duration_s=record.duration_s,
            ttft_s=record.ttft_s,
            prompt_tokens=record.prompt_tokens,
            cached_tokens=record.cached_tokens,
            output_tokens=record.output_tokens,
            turn=turn,
            queue_s=record.queue_s,
            mode=self._mode,
            endpoint=record.endpoint,
            model=record.model,
            alias=witness.asked_model if is_alias else None,
            stream=record.stream,
            outcome=record.outcome,
            choices=max(1, len(record.choices)),
            tenant=record.tenant,
            session=record.session,
            instance=record.instance,
            wants_logprobs=self._lens.wants_logprobs,
            status=record.status,
            tenant_source=self._tenant_source,
            priority=witness.priority,
            priority_in_header=witness.priority_in_header,
            leg=record.leg,
        )
        self._queue.append(_Ended(entry, record if is_kept else None, witness))
        if not self._wake.is_set():
            self._wake.set()

    def erase(self, purge: Purge) -> None:
        self._purges.add(purge)
        theirs = set(filter(purge.is_theirs, {tenant for tenant, _ in self._turns}))
        for session in [session for session in self._turns if session[0] in theirs]:
            del self._turns[session]

    def settle(self, purge: Purge) -> None:
        with self._writing:
            self._flush()
            self._store.close()

    def close(self) -> None:
        self._closing.set()
        self._wake.set()
        self._thread.join(_CLOSE_S)
        if self._thread.is_alive():
            _log.warning("gave up waiting for the last captures to reach %s", self._store.folder)

    def _reserve(self, size_bytes: int) -> bool:
        held_bytes = self._reserved_bytes - self._released_bytes
        if size_bytes > _LARGEST_PART_BYTES or held_bytes + size_bytes > _HELD_BYTES:
            return False
        self._reserved_bytes += size_bytes
        return True

    def _next_turn(self, record: Record) -> int:
        """Turns are numbered, so that a reader can tell when one is missing."""
        if record.session is None:
            return 0
        turn = self._turns.pop((record.tenant, record.session), 0)
        self._turns[record.tenant, record.session] = turn + 1
        if len(self._turns) > _MOST_SESSIONS:
            self._turns.popitem(last=False)
        return turn

    def _run(self) -> None:
        while not self._closing.is_set():
            self._wake.clear()
            with self._writing:
                self._flush()
            if not self._closing.is_set():
                self._wake.wait(_RETRY_S if self._store.backlog else self._expire_every_s)
                self._closing.wait(_BATCH_S)
        with self._writing:
            self._flush()
            self._store.close()

    def _flush(self) -> None:
        batch = deque(self._queue.popleft() for _ in range(len(self._queue)))
        try:
            with self._store.batch():
                while batch:
                    self._write(batch.popleft())
                if self._expire_every_s and time.monotonic() >= self._expire_at:
                    self._expire_at = time.monotonic() + self._expire_every_s / 2
                    self._store.expire()
        except OSError as error:
            for ended in batch:
                self._released_bytes += ended.witness.held_bytes
                self._drop("disk", error.strerror, lost_at=ended.entry.started_at)
        self._count_deleted()

    def _write(self, ended: _Ended) -> None:
        entry, record, witness = ended
        try:
            if record is None:
                self._drop("memory")
            else:
                self._store.append(entry, witness.content(record, entry, secret=self._secret))
                return self._written.inc()
        except NoRoomError:
            self._drop("cap")
        except OSError as error:
            return self._drop("disk", error.strerror, lost_at=entry.started_at)
        except Exception as error:  # its message might quote a prompt
            cause = f"{type(error).__name__} in the proxy"
            return self._drop("disk", cause, lost_at=entry.started_at)
        finally:
            self._released_bytes += witness.held_bytes
        # The lengths and times still serve a replay of shapes, and mark the gap in an episode.
        entry.is_dropped = True
        try:
            self._store.append(entry, Content())
        except OSError:
            self._store.backlog.lose("captures", "dropped", 1, at=entry.started_at)

    def _count_deleted(self) -> None:
        if self._store.deleted_bytes["cap"] and time.monotonic() >= self._tell_of_deleting_at:
            self._tell_of_deleting_at = time.monotonic() + _TELL_OF_DELETING_EVERY_S
            _log.warning(
                "deleting the oldest captured requests in %s, to stay under --capture-max-bytes",
                self._store.folder,
            )
        for reason, size_bytes in self._store.deleted_bytes.items():
            self._deleted.labels(reason).inc(size_bytes)
            self._store.deleted_bytes[reason] = 0

    def _drop(self, reason: str, cause: str | None = None, *, lost_at: float | None = None) -> None:
        """`lost_at` is the arrival of a request of which no file will hold anything."""
        if lost_at is not None:
            self._store.backlog.lose("captures", "dropped", 1, at=lost_at)
        self._dropped.labels(reason).inc()
        if time.monotonic() >= self._warn_at:
            self._warn_at = time.monotonic() + _WARN_EVERY_S
            _log.warning(
                "dropping captures for %s: %s", self._store.folder, cause or _DROPS[reason]
            )
