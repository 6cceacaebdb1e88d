"""The way that nearly every token takes: from one socket's read to the other's write, in one call.

Between two tokens the processor's caches go cold, so a chunk costs by the code that it touches.
This passes by the HTTP parser, the framer and the JSON parser, for a read that is exactly one HTTP
chunk of one plain event of vLLM. It gives what they would give.
"""

from collections.abc import Callable

from everytoken.meter.answer import PENDING_BYTES, Words
from everytoken.meter.track import Track
from everytoken.wire.dialects.vllm import match_event, match_ids
from everytoken.wire.reading import CONTENT, REASONING, SILENT

_LONGEST_BYTES = 2048
_SIZE_LINES = [b"%x\r\n" % size for size in range(_LONGEST_BYTES + 2)]
# The same lines, by the length of the whole chunk.
_LINE_OF_LENGTH = {len(line) + size + 2: line for size, line in enumerate(_SIZE_LINES[:-2])}
_DIGITS_OF_ID = 9
_QUOTE, _BACKSLASH, _LF, _CR = b'"\\\n\r'


class Shortcut:
    """For the first choice of a stream, once that has had a token.

    A stream's events differ only in their text and ids. So it keeps the bytes around those from
    the last event that it matched, and compares before it matches again.
    """

    __slots__ = (
        "_arrived_ns",
        "_head",
        "_hidden",
        "_hides_ids",
        "_kind",
        "_middle",
        "_said",
        "_tail",
        "_track",
        "_words",
        "_write",
    )

    def __init__(
        self,
        track: Track,
        write: Callable[[bytes], None],
        *,
        arrived_ns: int,
        hides_ids: bool,
        words: Words | None = None,
    ) -> None:
        self._words = words
        self._said = bytearray()  # where `words` takes plain text of this kind
        self._track = track
        self._write = write
        self._arrived_ns = arrived_ns
        self._hides_ids = hides_ids
        self._head = self._middle = self._tail = b"\0"  # before the text, before the ids, and after
        self._hidden = b""  # all after the text, with null for the ids
        self._kind = CONTENT

    def take(self, chunk: bytes, now_ns: int) -> bool:
        """False, with nothing done, for any other read."""
        line = _LINE_OF_LENGTH.get(len(chunk))
        if line is None:
            return False
        start, _, end = chunk.partition(self._middle)
        text, ids = start.removeprefix(line + self._head), end.removesuffix(self._tail)
        # Were the head or the tail not there, the chunk's line ends would be left in these two.
        is_plain = not (_QUOTE in text or _BACKSLASH in text or _LF in text or _CR in text)
        is_one = is_plain and ids.isdigit() and len(ids) <= _DIGITS_OF_ID
        if not (is_one or (is_plain and match_ids(ids))):
            if (parts := self._match(chunk, line)) is None:
                return False
            (text, ids), is_plain = parts, False
        if self._hides_ids:
            head, hidden = self._head, self._hidden
            size = len(head) + len(text) + len(hidden) - 2
            chunk = b"".join((_SIZE_LINES[size], head, text, hidden))
        try:
            self._write(chunk)
        except RuntimeError:  # uvloop's word for a socket that has just closed
            return False
        track = self._track
        track.at_us.append((now_ns - self._arrived_ns) // 1000)
        track.kinds.append(self._kind if text else SILENT)
        if is_one:
            track.sizes.append(1)
            track.ids.append(int(ids))
        else:
            track.add_ids(ids, is_silent=not text)
        if self._words is not None:
            if is_plain and len(said := self._said) < PENDING_BYTES:
                said += text
            else:
                self._words.add_spelled(0, self._kind, text)
        return True

    def _match(self, chunk: bytes, line: bytes) -> tuple[bytes, bytes] | None:
        """The text and the ids. What lies around them is kept."""
        found = match_event(chunk, len(line), len(chunk) - 2)
        if not (found and found[2] == b"0" and chunk.startswith(line) and chunk.endswith(b"\r\n")):
            return None
        text_start, text_end = found.span(4)
        ids_start, ids_end = found.span(5)
        self._head = chunk[len(line) : text_start]
        self._middle, self._tail = chunk[text_end:ids_start], chunk[ids_end:]
        self._hidden = self._middle[:-1] + b"null" + self._tail[1:]
        self._kind = REASONING if found[3] else CONTENT
        if self._words is not None:
            self._said = self._words.pending(0, self._kind)
        return found[4], found[5]
