"""Server-sent events, cut apart and edited without changing a byte that need not change."""

import re

from everytoken.wire import effort
from everytoken.wire.jsonedit import Text

_LINE_END = re.compile(rb"\r\n?|\n")
_BOM = b"\xef\xbb\xbf"
_COLON = ord(":")
_COPIED_BYTES = 1 << 20


class EventTooLargeError(Exception):
    """An event passed the framer's limit."""


class Framer:
    """Cuts a stream into units that, joined, give the stream back.

    A unit is a whole event with its closing blank line, a comment line between events, or a
    spare line ending. Each byte is scanned once, however the stream is split into reads.
    """

    __slots__ = ("_after_cr", "_limit", "_mid_line", "held")

    def __init__(self, max_event_bytes: int) -> None:
        self.held = bytearray()  # the start of an unfinished unit
        self._limit = max_event_bytes
        self._mid_line = False
        self._after_cr = False

    def feed(self, data: bytes, units: list[Text]) -> None:
        """Append the finished units to `units`, which keeps them even if this then raises."""
        start = line = 0
        if self._after_cr and data:
            self._after_cr = False
            if data.startswith(b"\n"):  # the second half of a CRLF, not a blank line
                line = 1
                if not self.held:
                    units.append(b"\n")
                    start = 1
        has_cr = b"\r" in data
        while True:
            if not has_cr:
                end = data.find(b"\n", line)
                after = end + 1
            elif found := _LINE_END.search(data, line):
                end, after = found.span()
                self._after_cr = after == len(data) and data.endswith(b"\r")
            else:
                break
            if end < 0:
                break
            blank = end == line and not self._mid_line
            self._mid_line = False
            line = after
            if blank or (self.held[0] if self.held else data[start]) == _COLON:
                if self.held or after - start > self._limit:
                    self._hold(data[start:after])
                units.append(self.flush() or data[start:after])
                start = after
        if line < len(data):
            self._mid_line = True
        if start < len(data):
            self._hold(data[start:])

    def flush(self) -> Text:
        """Give up what is held. A large unit is not copied."""
        if not (unit := self.held):
            return b""
        self.held = bytearray()
        return bytes(unit) if len(unit) <= _COPIED_BYTES else unit

    def _hold(self, part: bytes) -> None:
        if len(self.held) + len(part) > self._limit:
            self.held = bytearray()
            raise EventTooLargeError
        self.held += part


def _value_start(line: bytes) -> int | None:
    """Where a `data` line's value starts, or None for any other line."""
    at = len(_BOM) if line.startswith(_BOM) else 0
    if line.startswith(b"data:", at):
        return at + 6 if line.startswith(b" ", at + 5) else at + 5
    return at + 4 if line[at:].rstrip(b"\r\n") == b"data" else None


def _is_one_line(unit: bytes) -> bool:
    return unit.startswith(b"data: ") and unit.find(b"\n") == len(unit) - 2 and b"\r" not in unit


def data_of(unit: bytes) -> bytes:
    """The unit's `data` lines as a client would join them: empty if it has none."""
    if _is_one_line(unit):
        return unit[6:-2]
    effort.spend(2 * (unit.count(b"\n") + unit.count(b"\r")))
    lines = unit.splitlines()
    return b"\n".join(line[at:] for line in lines if (at := _value_start(line)) is not None)


def with_data(unit: bytes, data: bytes) -> bytes:
    """The unit with new data, keeping its other fields, spacing and line endings.

    `data` has no more lines than the data that it replaces.
    """
    if _is_one_line(unit):
        return b"data: %b\n\n" % data
    values = data.split(b"\n")[::-1]
    lines = []
    for line in unit.splitlines(keepends=True):
        at = _value_start(line)
        if at is None:
            lines.append(line)
        elif values:
            value, name = values.pop(), line[:at]
            if value and b":" not in name:
                name += b":"
            lines.append(name + value + line[len(line.rstrip(b"\r\n")) :])
    return b"".join(lines)
