"""The seam between the relay and everything that consumes its measurements."""

from collections.abc import Iterator
from typing import Protocol

from everytoken.meter.facts import Facts
from everytoken.meter.record import Record

Headers = list[tuple[bytes, bytes]]


class OpenRequest(Protocol):
    id: str
    facts: Facts

    def snapshot(self, *, chunks: bool = True) -> Record:
        """The request so far. Without `chunks`, the cost does not grow with the output."""


class Observer:
    """Its methods run on the event loop, so none but `close` may block."""

    # Whether it also hears of embeddings and the like, which have a count and no timings.
    takes_other_routes = False

    def opened(self, request: OpenRequest, headers: Headers) -> None:
        """A request arrived. `headers` (names in lower case) go to the engine, as edited here."""

    def digest(self, request: OpenRequest, record: Record) -> Iterator[None]:
        """Work that grows with the output, in steps of about 2 ms. It runs before `ended`."""
        return iter(())

    def ended(self, record: Record) -> None:
        """Called exactly once for each opened request. The record is shared: do not change it."""

    def close(self) -> None:
        """The proxy is stopping: flush what is held."""


class AnswerKey(Observer):
    """Gives each request the key of its answer's digest."""

    def __init__(self, key: bytes) -> None:
        self._key = key

    def opened(self, request: OpenRequest, headers: Headers) -> None:
        request.facts.answer_key = self._key
