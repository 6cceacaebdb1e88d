"""How deeply a JSON text nests, found without parsing it, in linear time and little memory."""

from itertools import accumulate

from everytoken.wire import effort
from everytoken.wire.jsonedit import Text

_SLICE_BYTES = 1 << 16
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # +1 and -1, as signed bytes
_OTHERS = bytes(set(range(256)) - set(b'"[]{}'))


def _has_more_openers(text: Text, limit: int) -> bool:
    # `find` outruns `count` many times over on long prose.
    for opener in b"[{":
        at = -1
        while (at := text.find(opener, at + 1)) >= 0:
            limit -= 1
            if limit < 0:
                return True
    return False


def nests_deeper(text: Text, limit: int) -> bool:
    effort.skim(len(text) // 4)
    if not _has_more_openers(text, limit):
        return False
    depth = in_string = 0
    escape = b""
    for start in range(0, len(text), _SLICE_BYTES):
        part = escape + text[start : start + _SLICE_BYTES]
        effort.skim(len(part))
        part = part.replace(b"\\\\", b"")
        escape = b"\\" if part.endswith(b"\\") else b""
        marks = part.replace(b'\\"', b"").translate(_STEPS, _OTHERS)
        effort.decode(len(marks))
        runs = marks.split(b'"')
        steps = memoryview(b"".join(runs[in_string::2])).cast("b")
        in_string = (in_string + len(runs) - 1) % 2
        depths = list(accumulate(steps, initial=depth))
        if max(depths) > limit:
            return True
        depth = depths[-1]
    return False
