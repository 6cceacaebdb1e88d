"""The seam between the relay and everything that consumes its measurements."""

from collections.abc import Callable, Iterator
from math import inf
from typing import NamedTuple, Protocol

from everytoken.meter.facts import Facts
from everytoken.meter.record import Record

Headers = list[tuple[bytes, bytes]]


class OpenRequest(Protocol):
    id: str
    facts: Facts

    def snapshot(self, *, chunks: bool = True) -> Record:
        """The request so far. Without `chunks`, the cost does not grow with the output."""


class Purge(NamedTuple):
    """`everytoken purge` is erasing a tenant."""

    is_theirs: Callable[[str | None], bool]
    keeps_usage: bool
    # The id and arrival of everyone's open requests, as a body may yet name its tenant.
    open_requests: frozenset[tuple[str, float]] = frozenset()
    lot_bits: int = 8  # how much of its name's hash the ledger may keep


class Purges:
    """Knows, at its end, a request that was open while its tenant was purged."""

    def __init__(self) -> None:
        self._met: dict[tuple[str, float], list[Purge]] = {}

    def add(self, purge: Purge) -> None:
        for request in purge.open_requests:
            self._met.setdefault(request, []).append(purge)

    def of(self, record: Record) -> Purge | None:
        """The strictest that covers it. Ask once."""
        if not self._met:
            return None
        met = self._met.pop((record.id, record.started_at), ())
        theirs = (purge for purge in met if purge.is_theirs(record.tenant))
        return min(theirs, key=lambda purge: purge.keeps_usage, default=None)


class Observer:
    """Its methods run on the event loop, so none but `settle` and `close` may block."""

    # Whether it also hears of embeddings and the like, which have a count and no timings.
    takes_other_routes = False
    # Whether `digest` and `ended` wait for `engine_s`, where the engine tells its steps. That takes
    # half a second, or a long step, in which a client may use the request's id again.
    waits_for_engine = True
    # Whether it holds a record of a loss that it has failed to write. Any thread may ask.
    is_behind = False
    # The oldest arrival of a request that has ended, and whose trace it has yet to write.
    unwritten_since = inf

    def opened(self, request: OpenRequest, headers: Headers) -> None:
        """A request arrived. `headers` (names in lower case) go to the engine, as edited here."""

    def asked(self, request: OpenRequest, headers: Headers) -> None:
        """Its body was read, and it is about to go to the engine. A refused one never is."""

    def digest(self, request: OpenRequest, record: Record) -> Iterator[None]:
        """Work that grows with the output, in steps of about 2 ms. It runs before `ended`."""
        return iter(())

    def ended(self, record: Record) -> None:
        """Called exactly once for each opened request. The record is shared: do not change it."""

    def put_steps(self, line: bytes) -> None:
        """The engine told these steps: a frame of `store.steps`, with its newline."""

    def erase(self, purge: Purge) -> None:
        """Drop what is held of the tenant, and keep nothing of its open requests."""

    def settle(self, purge: Purge) -> None:
        """After `erase`, on another thread: write what waits, and close the files."""

    def close(self) -> None:
        """The proxy is stopping: flush what is held."""


class AnswerKey(Observer):
    """Gives each request the key of its answer's digest."""

    def __init__(self, key: bytes) -> None:
        self._key = key

    def opened(self, request: OpenRequest, headers: Headers) -> None:
        request.facts.answer_key = self._key
