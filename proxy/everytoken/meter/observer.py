"""The seam between the relay and everything that consumes its measurements."""

from typing import Protocol

from everytoken.meter.record import Record

Headers = list[tuple[bytes, bytes]]


class OpenRequest(Protocol):
    id: str

    def snapshot(self, *, chunks: bool = True) -> Record:
        """The request so far. Without `chunks`, the cost does not grow with the output."""


class Observer:
    """Its methods run on the event loop, so none but `close` may block."""

    def opened(self, request: OpenRequest, headers: Headers) -> None:
        """A request arrived. `headers` (names in lower case) go to the engine, as edited here."""

    def ended(self, record: Record) -> None:
        """Called exactly once for each opened request. The record is shared: do not change it."""

    def close(self) -> None:
        """The proxy is stopping: flush what is held."""
