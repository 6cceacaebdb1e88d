"""Open requests, the most recent finished ones, and the engine's steps, in bounded memory.

All but open requests are kept as JSON. That is a fifth of a record's size, and leaves a page
request nothing to compute on the loop that relays tokens.
"""

from collections import deque
from itertools import chain, islice
from typing import NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from everytoken.inspector.questions import ids_meant
from everytoken.meter.observer import OpenRequest, Purge, Purges
from everytoken.meter.record import Record

MAX_REQUESTS = 2000
MAX_SUMMARY_BYTES = 2 << 20
MAX_TIMELINE_BYTES = 8 << 20
MAX_TIMELINE_TOKENS = 200_000  # encoding more at once would delay other streams' tokens
MAX_STEPS_BYTES = 2 << 20

T = TypeVar("T")


class Held(NamedTuple):
    id: str
    started_at: float
    tenant: str | None
    summary: bytes
    timeline: bytes = b""  # the whole trace, until the room is needed

    @property
    def line(self) -> bytes:
        return self.timeline or self.summary


def _encode(record: Record) -> bytes:
    # The encoder over-allocates by up to half, and a copy does not.
    return bytes(memoryview(msgspec.json.encode(record)))


def without_chunks(record: Record) -> Record:
    """The record without anything that grows with the output."""
    choices = [
        replace(choice, chunk_at_us=[], chunk_tokens=[], chunk_kinds="", token_ids=None)
        for choice in record.choices
    ]
    return replace(record, choices=choices)


def _hold(record: Record, *, chunks: bool) -> Held:
    summary, timeline = _encode(without_chunks(record)), _encode(record) if chunks else b""
    return Held(record.id, record.started_at, record.tenant, summary, timeline)


def so_far(request: OpenRequest, *, chunks: bool = True) -> Held:
    record = request.snapshot(chunks=False)
    chunks = chunks and record.output_tokens <= MAX_TIMELINE_TOKENS
    return _hold(request.snapshot() if chunks else record, chunks=chunks)


def _newest(count: int, *queues: deque[T]) -> list[T]:
    """Oldest first, as the queues are."""
    return list(islice(chain(*map(reversed, reversed(queues))), count))[::-1]


class Store:
    def __init__(self) -> None:
        self.open: dict[str, OpenRequest] = {}  # oldest first
        self.ended_count = self.frame_count = 0
        self._purges = Purges()
        self._bare: deque[Held] = deque()  # older than the timed, and without their timelines
        self._timed: deque[Held] = deque()
        self._frames: deque[bytes] = deque()
        self._summary_bytes = self._timeline_bytes = self._frame_bytes = 0

    @property
    def kept_counts(self) -> tuple[int, int, int]:
        """Of requests, of those that have their timelines, and of frames."""
        return len(self._bare) + len(self._timed), len(self._timed), len(self._frames)

    @property
    def has_forgotten(self) -> bool:
        return self.kept_counts[0] < self.ended_count

    def add(self, record: Record) -> None:
        self.open.pop(record.id, None)
        if self._purges.of(record):
            return
        self.ended_count += 1
        self._timed.append(
            held := _hold(record, chunks=record.output_tokens <= MAX_TIMELINE_TOKENS)
        )
        self._summary_bytes += len(held.summary)
        self._timeline_bytes += len(held.timeline)
        while self._timeline_bytes > MAX_TIMELINE_BYTES:
            held = self._timed.popleft()
            self._timeline_bytes -= len(held.timeline)
            self._bare.append(held._replace(timeline=b""))
        while self.kept_counts[0] > MAX_REQUESTS or self._summary_bytes > MAX_SUMMARY_BYTES:
            held = (self._bare or self._timed).popleft()
            self._summary_bytes -= len(held.summary)
            self._timeline_bytes -= len(held.timeline)

    def add_frame(self, line: bytes) -> None:
        self.frame_count += 1
        self._frames.append(line := line.removesuffix(b"\n"))
        self._frame_bytes += len(line)
        while self._frame_bytes > MAX_STEPS_BYTES:
            self._frame_bytes -= len(self._frames.popleft())

    def erase(self, purge: Purge) -> None:
        """Steps name no tenant, and stay."""
        self._purges.add(purge)
        self.open = {
            key: each for key, each in self.open.items() if not purge.is_theirs(each.facts.tenant)
        }
        self._bare = deque(held for held in self._bare if not purge.is_theirs(held.tenant))
        self._timed = deque(held for held in self._timed if not purge.is_theirs(held.tenant))
        self._summary_bytes = sum(len(held.summary) for held in chain(self._bare, self._timed))
        self._timeline_bytes = sum(len(held.timeline) for held in self._timed)

    def ended_after(self, seen_count: int) -> list[Held]:
        """Those kept of the requests that ended after the first `seen_count`."""
        return _newest(self.ended_count - seen_count, self._bare, self._timed)

    def frames_after(self, seen_count: int) -> list[bytes]:
        return _newest(self.frame_count - seen_count, self._frames)

    def find(self, request_id: str, started_at: float | None) -> Held | None:
        """Without `started_at`, the latest: a client may use an id again once it has ended."""
        for meant in ids_meant(request_id):
            opened = [so_far(request)] if (request := self.open.get(meant)) else []
            for held in chain(opened, reversed(self._timed), reversed(self._bare)):
                if held.id == meant and started_at in (None, held.started_at):
                    return held
        return None
