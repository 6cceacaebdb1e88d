"""Takes the engine's bytes, notes them on a timeline, and gives the client's bytes."""

from collections.abc import Callable
from functools import partial

from everytoken.meter.answer import Words
from everytoken.meter.shortcut import Shortcut
from everytoken.meter.timeline import Timeline
from everytoken.meter.track import Backlog
from everytoken.wire import added_usage, effort, sse
from everytoken.wire.dialects.vllm import match_event
from everytoken.wire.jsonedit import Text
from everytoken.wire.negotiation import Negotiation
from everytoken.wire.reader import Read, Reader
from everytoken.wire.reading import CONTENT, REASONING, SILENT

_SMALL_BYTES = 1 << 12
_SPARE_BYTES = len(b"data:1\n\n")  # a shorter unit has no data, and a flood of them must be cheap


class Tap:
    """One response's way through the proxy. What it cannot read, it passes on as a miss.

    Under `quick`, a unit that is too heavy to read at once stays at the end of `waiting`, with
    those after it before it. The caller has `reader.unit` run elsewhere, and then calls `resume`.
    """

    __slots__ = (
        "_dropped",
        "_framer",
        "_is_plain",
        "_is_quick",
        "_negotiation",
        "_on_model",
        "_shortcut",
        "_timeline",
        "kept_finish",
        "overflowed",
        "reader",
        "waiting",
    )

    def __init__(
        self,
        timeline: Timeline,
        reader: Reader,
        *,
        negotiation: Negotiation,
        max_event_bytes: int,
        on_model: Callable[[str], None] = lambda model: None,
        quick: bool = False,
    ) -> None:
        self.reader = reader
        self.overflowed = False  # an event was too large, and the stream must end
        self.waiting: list[Text] = []
        self.kept_finish = b""  # the last chunk, which waits for its system_fingerprint
        self._timeline = timeline
        self._negotiation = negotiation
        self._framer = sse.Framer(max_event_bytes)
        self._on_model: Callable[[str], None] | None = on_model
        self._is_quick = quick
        self._dropped = False
        self._is_plain = False  # the events are vLLM's, and have named their model
        self._shortcut: Callable[[bytes, int], bool] | None = None
        request = timeline.facts.request
        timeline.expected_choices = request.n * request.prompts
        timeline.words = Words() if request.is_traced else None

    @property
    def held_bytes(self) -> int:
        """Of an event that has not ended."""
        return len(self._framer.held)

    def feed(self, data: bytes, now_ns: int) -> bytes:
        """One read of a stream. Only whole events come out."""
        if not self._framer.held and (event := self._plain_tokens(data, now_ns)):
            return event
        try:
            self._framer.feed(data, self.waiting)
        except sse.EventTooLargeError:
            self.overflowed = True
        self.waiting.reverse()
        return self.go_on(now_ns)

    def go_on(self, now_ns: int) -> bytes:
        """Read the waiting units, up to one that is too heavy."""
        waiting, sent = self.waiting, []
        while waiting:
            unit = waiting[-1]
            if self._dropped and unit == b"\n":  # the end of a dropped event's CRLF, read late
                self._dropped = False
                waiting.pop()
            elif len(unit) < _SPARE_BYTES and not self.kept_finish:
                self._dropped = False
                sent.append(waiting.pop())
            elif event := self._plain_tokens(unit, now_ns):
                sent.append(event)
                waiting.pop()
            else:
                read = partial(self.reader.unit, unit)
                try:
                    sent += self.resume(
                        *(effort.quickly(read) if self._is_quick else read()), now_ns
                    )
                except effort.TooHeavyError:
                    break
        return b"".join(sent)

    def resume(self, read: Read, unit: Text, now_ns: int) -> tuple[bytes, Text]:
        """Take what came of the last waiting unit, and give the bytes to send."""
        self.waiting.pop()
        self._dropped = not unit
        self.note(read, now_ns)
        if read.fingerprint is not None:
            self._negotiation.system_fingerprint = read.fingerprint
        kept = self.release()
        if not read.lacks_fingerprint or not 0 < len(unit) <= _SMALL_BYTES * 16:
            return kept, unit
        self.kept_finish = bytes(unit)
        may_have_one = self._negotiation.system_fingerprint != b"" or b"kv_transfer_params" in unit
        # The usage chunk follows the last choice's end at once. An earlier one cannot wait for it.
        return kept, b"" if may_have_one and self._timeline.is_finished else self.release()

    def release(self) -> bytes:
        """Give up the kept chunk, with the fingerprint that the engine last showed."""
        unit, self.kept_finish = self.kept_finish, b""
        if unit and (fingerprint := self._negotiation.system_fingerprint):
            return sse.with_data(unit, added_usage.with_fingerprint(sse.data_of(unit), fingerprint))
        return unit

    def note(self, read: Read, now_ns: int | None) -> None:
        """Take what came of a unit, or without a time, of an answer that was not streamed."""
        timeline, self.reader = self._timeline, read.reader
        if not self.reader.dialect.honours_n:
            timeline.expected_choices = 1
        if read.reading is None:
            timeline.misses += 1
            return
        timeline.add(read.reading, now_ns)
        if self._on_model and read.reading.model:
            self._on_model(read.reading.model)
            self._on_model = None
        self._is_plain = self._on_model is None and self.reader.dialect.name == "vllm"

    def whole(self, body: Text) -> Text:
        """A response that was not streamed."""
        read, edited = self.reader.answer(body)
        self.note(read, None)
        return edited

    def take_rest(self) -> Text:
        """The stream ended in order. The rest may be an event that lacks only its blank line."""
        return self._framer.flush()

    def last(self, read: Read, unit: Text, now_ns: int) -> Text:
        """Take what came of the rest, and give it if it is whole."""
        if read.reading is None:
            return b""
        self.note(read, now_ns)
        if self._timeline.has_last_event or self._timeline.is_whole:
            return unit
        # An error event follows, and must not run into this one.
        return unit.rstrip(b"\r\n") + b"\n\n" if read.is_event and unit else b""

    def flush(self, now_ns: int) -> bytes:
        """All that is left at an orderly end, for a caller that has no helper."""
        rest = self.take_rest()
        return self.release() + (self.last(*self.reader.unit(rest), now_ns) if rest else b"")

    def _plain_tokens(self, event: Text, now_ns: int) -> bytes | None:
        """It gives what the reader would give, for the one shape that it matches."""
        if not self._is_plain or self.kept_finish or len(event) > _SMALL_BYTES:
            return None
        if not (found := match_event(event)):
            return None
        before, index, reasoning, text, ids, after = found.groups()
        timeline = self._timeline
        if (track := timeline.tracks.get(int(index))) is None:
            return None
        if not track.at_us:
            if b"\\" in text or not text.isascii():
                return None
            track.first_characters = len(text)
        timeline.catch_up()
        kind = REASONING if reasoning else CONTENT
        track.add_plain((now_ns - timeline.arrived_ns) // 1000, kind if text else SILENT, ids)
        if timeline.words:
            timeline.words.add_spelled(int(index), kind, text)
        self._dropped = False
        return b"%bnull%b" % (before, after) if self.reader.hide_ids else bytes(event)

    def shortcut(self, write: Callable[[bytes], None]) -> Callable[[bytes, int], bool] | None:
        """What may take the next read in this tap's stead, and `write` it as an HTTP chunk."""
        if self._framer.held or self._dropped or self.kept_finish or self.waiting:
            return None
        if self._shortcut is None and self._is_plain:
            timeline, hides_ids = self._timeline, self.reader.hide_ids
            if (track := timeline.tracks.get(0)) and track.at_us:
                timeline.backlog = Backlog(track, timeline.words, arrived_ns=timeline.arrived_ns)
                self._shortcut = Shortcut(timeline.backlog, write, hides_ids=hides_ids).take
        return self._shortcut
