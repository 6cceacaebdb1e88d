"""Open requests, and the most recent finished ones, in bounded memory.

Finished requests are kept as the JSON that the page is sent. That is a fifth of a record's size,
and leaves a page request nothing to compute on the loop that relays tokens.
"""

import re
from collections import deque
from itertools import islice
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from everytoken.meter.observer import OpenRequest, Purge, Purges
from everytoken.meter.record import Record

MAX_REQUESTS = 2000
MAX_SUMMARY_BYTES = 2 << 20
MAX_TIMELINE_BYTES = 8 << 20
MAX_TIMELINE_TOKENS = 200_000  # encoding more at once would delay other streams' tokens

_TENANT = re.compile(rb'"tenant":(null|"(?:[^"\\]|\\.)*")')  # the first is the record's own


class Held(NamedTuple):
    started_at: float
    ended_at: float
    line: bytes


def _encode(record: Record) -> bytes:
    # The encoder over-allocates by up to half, and a copy does not.
    return bytes(memoryview(msgspec.json.encode(record)))


def summarise(record: Record) -> bytes:
    """The record without anything that grows with the output."""
    choices = [
        replace(choice, chunk_at_us=[], chunk_tokens=[], chunk_kinds="", token_ids=None)
        for choice in record.choices
    ]
    return _encode(replace(record, choices=choices))


def _hold(record: Record) -> Held:
    line = summarise(record) if record.output_tokens > MAX_TIMELINE_TOKENS else _encode(record)
    return Held(record.started_at, record.started_at + record.duration_s, line)


def so_far(request: OpenRequest) -> Held:
    record = request.snapshot(chunks=False)
    return _hold(record if record.output_tokens > MAX_TIMELINE_TOKENS else request.snapshot())


class Store:
    def __init__(self) -> None:
        self.open: dict[str, OpenRequest] = {}  # oldest first
        self.ended_count = 0
        self._purges = Purges()
        self._summaries: deque[bytes] = deque()
        self._summary_bytes = 0
        # Oldest first, by id and arrival: a client may use an id again once it has ended.
        self._timelines: dict[tuple[str, float], Held] = {}
        self._timeline_bytes = 0

    @property
    def kept_count(self) -> int:
        return len(self._summaries)

    @property
    def has_forgotten(self) -> bool:
        return len(self._timelines) < self.ended_count

    def add(self, record: Record) -> None:
        self.open.pop(record.id, None)
        if self._purges.of(record):
            return
        self.ended_count += 1
        summary = summarise(record)
        self._summaries.append(summary)
        self._summary_bytes += len(summary)
        while len(self._summaries) > MAX_REQUESTS or self._summary_bytes > MAX_SUMMARY_BYTES:
            self._summary_bytes -= len(self._summaries.popleft())

        key = (record.id, record.started_at)
        self._forget_timeline(key)
        self._timelines[key] = held = _hold(record)
        self._timeline_bytes += len(held.line)
        while len(self._timelines) > MAX_REQUESTS or self._timeline_bytes > MAX_TIMELINE_BYTES:
            self._forget_timeline(next(iter(self._timelines)))

    def erase(self, purge: Purge) -> None:
        def is_theirs(line: bytes) -> bool:
            named = _TENANT.search(line)
            return named is not None and purge.is_theirs(msgspec.json.decode(named[1]))

        self._purges.add(purge)
        self.open = {
            key: each for key, each in self.open.items() if not purge.is_theirs(each.facts.tenant)
        }
        self._summaries = deque(line for line in self._summaries if not is_theirs(line))
        self._summary_bytes = sum(map(len, self._summaries))
        for key in [key for key, held in self._timelines.items() if is_theirs(held.line)]:
            self._forget_timeline(key)

    def summaries_after(self, seen_count: int) -> list[bytes]:
        """Those kept of the requests that ended after the first `seen_count`, oldest first."""
        return list(islice(reversed(self._summaries), max(0, self.ended_count - seen_count)))[::-1]

    def find(self, request_id: str, started_at: float | None) -> Held | None:
        """Without `started_at`, the latest request with this id."""
        if request := self.open.get(request_id):
            held = so_far(request)
            if started_at in (None, held.started_at):
                return held
        if started_at is not None:
            return self._timelines.get((request_id, started_at))
        newest_first = reversed(self._timelines.items())
        return next((held for key, held in newest_first if key[0] == request_id), None)

    def ended_lines(self) -> list[Held]:
        return list(self._timelines.values())

    def _forget_timeline(self, key: tuple[str, float]) -> None:
        if held := self._timelines.pop(key, None):
            self._timeline_bytes -= len(held.line)
