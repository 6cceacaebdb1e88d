"""The observer behind `--capture`. A thread hashes, compresses and writes, so no token waits."""

from collections import OrderedDict, deque
from pathlib import Path
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter

from everytoken.capture.admission import Admission
from everytoken.capture.lens import CaptureLens
from everytoken.capture.store import Store
from everytoken.capture.witness import CaptureWitness
from everytoken.meter.observer import Headers, OpenRequest, Purge
from everytoken.meter.record import Record
from everytoken.store.captures.format import FOLDER, Content, Entry, Mode
from everytoken.store.folder import NoRoomError
from everytoken.store.scribe import Scribe

_HELD_BYTES = 256 << 20  # by open requests and the queue together
_LARGEST_PART_BYTES = 16 << 20  # parsing a body holds the interpreter's lock
_QUEUED_BYTES_PER_TOKEN = 100  # a record's lists
_MOST_QUEUED = 20_000
_MOST_SESSIONS = 100_000
_DROPS = {
    "memory": "a request is too large, or too many are open or waiting for the disk",
    "cap": "a request does not fit under --capture-max-bytes",
    "disk": "the disk failed",
}


class _Ended(NamedTuple):
    entry: Entry
    record: Record | None  # None once dropped, since it is what takes the memory
    witness: CaptureWitness


class Recorder(Scribe):
    holds = "captures"
    batch_s = 0.25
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
        self._mode = mode
        self._lens = CaptureLens(wants_logprobs=logprobs)
        self._secret = secret
        self._tenant_source = tenant_source
        self._admission = Admission()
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
        super().__init__(self._store.folder, self._store.backlog, max_age_s=max_age_s)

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
        super().erase(purge)
        theirs = set(filter(purge.is_theirs, {tenant for tenant, _ in self._turns}))
        for session in [session for session in self._turns if session[0] in theirs]:
            del self._turns[session]

    def _close_files(self) -> None:
        self._store.close()

    def _expire(self) -> None:
        self._store.expire()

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

    def _flush(self) -> None:
        batch = deque(self._queue.popleft() for _ in range(len(self._queue)))
        try:
            with self._store.batch():
                while batch:
                    self._write(batch.popleft())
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
            self._store.backlog.drop("captures", 1, at=entry.started_at)

    def _count_deleted(self) -> None:
        if self._store.deleted_bytes["cap"]:
            what = f"deleting the oldest captured requests in {self._folder}"
            self._warn(f"{what}, to stay under --capture-max-bytes", every_s=3600)
        for reason, size_bytes in self._store.deleted_bytes.items():
            self._deleted.labels(reason).inc(size_bytes)
            self._store.deleted_bytes[reason] = 0

    def _drop(self, reason: str, cause: str | None = None, *, lost_at: float | None = None) -> None:
        """`lost_at` is the arrival of a request of which no file will hold anything."""
        if lost_at is not None:
            self._store.backlog.drop("captures", 1, at=lost_at)
        self._dropped.labels(reason).inc()
        self._warn(f"dropping captures for {self._folder}: {cause or _DROPS[reason]}")
