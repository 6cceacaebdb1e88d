"""The way that nearly every token takes: from one socket's read to the other's write, in one call.

Between two tokens the processor's caches go cold, so a chunk costs by the code that it touches.
This passes by the HTTP parser, the framer and the JSON parser, for a read that is exactly one HTTP
chunk of one plain event of vLLM. It gives what they would give.
"""

from collections.abc import Callable

from everytoken.meter.track import Backlog
from everytoken.wire.dialects.vllm import match_event, match_ids
from everytoken.wire.reading import CONTENT, REASONING

_LONGEST_BYTES = 2048
_SIZE_LINES = [b"%x\r\n" % size for size in range(_LONGEST_BYTES + 2)]
# The same lines, by the length of the whole chunk.
_LINE_OF_LENGTH = {len(line) + size + 2: line for size, line in enumerate(_SIZE_LINES[:-2])}
_DIGITS_OF_ID = 9
_BACKLOG_ITEMS = 3 * 48  # three for each chunk, and some 6 KB in all
_QUOTE, _BACKSLASH, _LF, _CR = b'"\\\n\r'


class Shortcut:
    """For the first choice of a stream, once that has had a token.

    A stream's events differ only in their text and ids. So it keeps the bytes around those from
    the last event that it matched, and compares before it matches again.
    """

    __slots__ = (
        "_around",
        "_backlog",
        "_head",
        "_hidden",
        "_hides_ids",
        "_items",
        "_middle",
        "_tail",
        "_write",
    )

    def __init__(
        self, backlog: Backlog, write: Callable[[bytes], None], *, hides_ids: bool
    ) -> None:
        self._backlog, self._items = backlog, backlog.items
        self._write = write
        self._hides_ids = hides_ids
        self._head = self._middle = self._tail = b"\0"  # before the text, before the ids, and after
        self._hidden = b""  # all after the text, with null for the ids
        self._around = 0  # the size of such a chunk, less its text

    def take(self, chunk: bytes, now_ns: int) -> bool:
        """False, with nothing done, for any other read."""
        line = _LINE_OF_LENGTH.get(len(chunk))
        if line is None:
            return False
        start, _, end = chunk.partition(self._middle)
        text, ids = start.removeprefix(line + self._head), end.removesuffix(self._tail)
        # Were the head or the tail not there, the chunk's line ends would be left in these two.
        is_plain = not (_QUOTE in text or _BACKSLASH in text or _LF in text or _CR in text)
        if not (is_plain and ((ids.isdigit() and len(ids) <= _DIGITS_OF_ID) or match_ids(ids))):
            if (parts := self._match(chunk, line)) is None:
                return False
            text, ids = parts
        if self._hides_ids:
            line = _SIZE_LINES[self._around + len(text)]
            chunk = b"".join((line, self._head, text, self._hidden))
        try:
            self._write(chunk)
        except RuntimeError:  # uvloop's word for a socket that has just closed
            return False
        items = self._items
        items += now_ns, text, ids
        if len(items) >= _BACKLOG_ITEMS:
            self._backlog.enter()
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
        self._around = len(self._head) + len(self._hidden) - 2
        if (kind := REASONING if found[3] else CONTENT) != self._backlog.kind:
            self._backlog.enter()
            self._backlog.kind = kind
        return found[4], found[5]
