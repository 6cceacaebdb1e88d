"""Takes the engine's bytes, notes them on a timeline, and gives the client's bytes."""

from collections.abc import Callable

from everytoken.meter.timeline import Timeline
from everytoken.wire import sse
from everytoken.wire.dialects.vllm import match_one_token
from everytoken.wire.reader import Reader
from everytoken.wire.reading import CONTENT, REASONING, SILENT


class Tap:
    """One response's way through the proxy. What it cannot read, it passes on as a miss."""

    __slots__ = (
        "_dropped",
        "_framer",
        "_on_model",
        "_timeline",
        "is_done",
        "overflowed",
        "reader",
    )

    def __init__(
        self,
        timeline: Timeline,
        reader: Reader,
        max_event_bytes: int,
        on_model: Callable[[str], None],
    ) -> None:
        self.reader = reader
        self.is_done = False  # the stream's last event has passed
        self.overflowed = False  # an event was too large, and the stream must end
        self._timeline = timeline
        self._framer = sse.Framer(max_event_bytes)
        self._on_model: Callable[[str], None] | None = on_model
        self._dropped = False

    def feed(self, data: bytes, now_ns: int) -> bytes:
        """One read of a stream. Only whole events come out."""
        if not self._framer.held and (event := self._one_token(data, now_ns)):
            return event
        units: list[bytes] = []
        try:
            self._framer.feed(data, units)
        except sse.EventTooLargeError:
            self.overflowed = True
        return b"".join([self._one_token(u, now_ns) or self._unit(u, now_ns) for u in units])

    def flush(self, now_ns: int) -> bytes:
        """The stream ended in order. Pass on a last event that lacks only its blank line."""
        rest = self._framer.flush()
        misses = self._timeline.misses
        unit = self._unit(rest, now_ns) if rest else b""
        is_whole = self._timeline.misses == misses
        self._timeline.misses = misses
        if not unit or not is_whole:
            return b""
        if self.is_done or self._timeline.is_finished:
            return unit
        # An error event follows, and must not run into this one.
        return unit.rstrip(b"\r\n") + b"\n\n" if sse.data_of(unit) else b""

    def whole(self, body: bytes) -> bytes:
        """A response that was not streamed."""
        return self._read(body, None) or body

    def _one_token(self, event: bytes, now_ns: int) -> bytes | None:
        """The hot path. It gives what `_unit` would give, for the one shape that it matches."""
        if self._on_model or not (found := match_one_token(event)):
            return None
        index, field, text, token_id, rest = found.groups()
        timeline = self._timeline
        track = timeline.tracks[int(index)]
        track.at_us.append((now_ns - timeline.arrived_ns) // 1000)
        track.kinds.append(SILENT if not text else REASONING if field == b"reasoning" else CONTENT)
        track.ids.append(int(token_id))
        self._dropped = False
        if self.reader.hide_ids:
            return b"%bnull%b" % (event[: -2 - len(token_id) - len(rest)], rest)
        return event

    def _unit(self, unit: bytes, now_ns: int) -> bytes:
        if self._dropped and unit == b"\n":  # the end of a dropped event's CRLF, read late
            return b""
        self._dropped = False
        data = sse.data_of(unit)
        if not data or data.isspace():
            return unit
        if data.startswith(b"[DONE]"):
            self.is_done = True
            return unit
        edited = self._read(data, now_ns)
        if edited is None:
            self._dropped = True
            return b""
        return unit if edited is data else sse.with_data(unit, edited)

    def _read(self, text: bytes, now_ns: int | None) -> bytes | None:
        try:
            reading, edited = self.reader.read(text, streamed=now_ns is not None)
        except (ValueError, RecursionError):
            self._timeline.misses += 1
            return text
        self._timeline.add(reading, now_ns)
        self.is_done |= reading.last
        if self._on_model and reading.model:
            self._on_model(reading.model)
            self._on_model = None
        return edited
