"""What a socket has read, fed on in slices so that no sender can keep the event loop."""

import asyncio
from collections.abc import Callable
from time import monotonic_ns

from everytoken.relay.turns import Turns

_AT_ONCE_BYTES = 1 << 11
# The cost of a slice is in its lines: HTTP chunks, headers and events. So past the least, a slice
# goes on to the next line's end.
_LEAST_BYTES, _MOST_BYTES = 1 << 12, 1 << 18
_FEEDING_NS = 1_000_000  # after which other sockets have their turn


def _slice_end(data: bytes, start: int) -> int:
    end = min(len(data), start + _MOST_BYTES)
    if end - start <= _LEAST_BYTES:
        return end
    for line_end in b"\n\r":
        if (found := data.find(line_end, start + _LEAST_BYTES, end)) >= 0:
            end = found + 1
    return end


class Inflow:
    """The socket is read only while nothing waits here, so at most one read is ever held."""

    __slots__ = ("_at", "_feed", "_is_due", "_is_held", "_transport", "_turns", "waiting")

    def __init__(
        self, transport: asyncio.Transport, turns: Turns, feed: Callable[[bytes, int], None]
    ) -> None:
        self.waiting: list[tuple[bytes, int]] = []  # reads, and when they were made
        self._transport = transport
        self._turns = turns
        self._feed: Callable[[bytes, int], None] | None = feed
        self._at = 0
        self._is_held = self._is_due = False

    def add(self, data: bytes, now_ns: int) -> None:
        """Empty `data` is fed on too, in its place: it marks the end."""
        if self._feed is None:
            return
        if len(data) <= _AT_ONCE_BYTES and not (self.waiting or self._is_held):
            self._feed(data, now_ns)
            return
        self.waiting.append((data, now_ns))
        if not (self._is_due or self._is_held):
            self._is_due = True
            self._turns.call(self._feed_slices)
        if self.waiting and not self._transport.is_closing():
            self._transport.pause_reading()

    def hold(self, is_held: bool) -> None:
        self._is_held = is_held
        if self.waiting:
            self._go_on()

    def close(self) -> None:
        self._feed = None
        self.waiting.clear()

    def _go_on(self) -> None:
        if self.waiting and not (self._is_due or self._is_held):
            self._is_due = True
            self._turns.call_later(self._feed_slices)

    def _feed_slices(self) -> None:
        deadline_ns = monotonic_ns() + _FEEDING_NS
        try:
            while (
                self.waiting and self._feed and not self._is_held and monotonic_ns() < deadline_ns
            ):
                data, now_ns = self.waiting[0]
                start, self._at = self._at, _slice_end(data, self._at)
                part = data[start : self._at]
                if self._at == len(data):
                    self._at = 0
                    del self.waiting[0]
                self._feed(part, now_ns)
        finally:
            self._is_due = False
        if self.waiting:
            self._go_on()
        elif not self._transport.is_closing():
            self._transport.resume_reading()
