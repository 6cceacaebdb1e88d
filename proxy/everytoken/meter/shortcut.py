"""The way that nearly every token takes: from one socket's read to the other's write, in one call.

Between two tokens the processor's caches go cold, so a chunk costs by the code that it touches.
This passes by the HTTP parser, the framer and the JSON parser, for a read that is exactly one HTTP
chunk of one plain event of vLLM. It gives what they would give.
"""

from collections.abc import Callable

from everytoken.meter.track import Track
from everytoken.wire.dialects.vllm import match_chunk
from everytoken.wire.reading import CONTENT, REASONING, SILENT

_LONGEST_BYTES = 2048
# The line that gives a chunk's size, by the length of the whole chunk.
_SIZE_LINES = {
    len(line) + size + 2: line for size in range(_LONGEST_BYTES) for line in [b"%x\r\n" % size]
}


class Shortcut:
    """For the first choice of a stream, once that has had a token."""

    __slots__ = ("_arrived_ns", "_hides_ids", "_track", "_write")

    def __init__(
        self, track: Track, write: Callable[[bytes], None], *, arrived_ns: int, hides_ids: bool
    ) -> None:
        self._track = track
        self._write = write
        self._arrived_ns = arrived_ns
        self._hides_ids = hides_ids

    def take(self, chunk: bytes, now_ns: int) -> bool:
        """False, with nothing done, for any other read."""
        size_line = _SIZE_LINES.get(len(chunk))
        if size_line is None or (found := match_chunk(chunk)) is None:
            return False
        line, before, reasoning, text, ids, more, after = found.groups()
        if line != size_line:
            return False
        try:
            if self._hides_ids:
                size = len(before) + len(after) + 2  # with `null`, and without the chunk's CRLF
                self._write(b"%x\r\n%bnull%b" % (size, before, after))
            else:
                self._write(chunk)
        except RuntimeError:  # uvloop's word for a socket that has just closed
            return False
        track = self._track
        track.at_us.append((now_ns - self._arrived_ns) // 1000)
        track.kinds.append(SILENT if not text else REASONING if reasoning else CONTENT)
        if more:
            track.add_ids(ids, is_silent=not text)
        else:
            track.sizes.append(1)
            track.ids.append(int(ids))
        return True
