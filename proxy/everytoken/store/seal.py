"""The checksum that ends each line of traces and of steps, and each book of the ledger.

It is the last key of the line's own object: the CRC-32 of all that comes before it. So it stays
right wherever the line is copied, zipped or purged around, and no kill can part the two. It finds
accidents and edits, not a forger, who can compute it again.
"""

import re
from pathlib import Path

import msgspec
from zlib_ng.zlib_ng import crc32  # the same sums as zlib's, several times as quickly

from everytoken.files import read_own_lines

# A tool that writes JSON anew, such as jq, spaces this otherwise. What it makes has no seal.
_KEY = b', "crc":"'
_SEAL = _KEY + b'%08x"}'
_BYTES = len(_SEAL % 0)
# The last key before the choices, in releases 0.1 and 0.2.0.
_OLD_ENDING = re.compile(rb',"(?:misses|replay_of)":(?:\w+|"(?:[^"\\]|\\.)*"),"choices":\[')


def seal(crc: int) -> bytes:
    """It takes the place of the closing brace, and ends the line."""
    return _SEAL % crc + b"\n"


def sealed(line: bytes) -> bytes:
    """Of a JSON object, which must have a key."""
    body = line.rstrip()[:-1]
    return body + seal(crc32(body))


def resealed(line: bytes) -> bytes:
    """Of a sealed line that we have changed."""
    return sealed(line.rstrip()[:-_BYTES] + b"}")


def read_object(path: Path) -> bytes:
    """A file's one object, spaced as it was for its seal, however an editor has saved it."""
    text = msgspec.json.format(b"\n".join(read_own_lines(path)), indent=-1)
    return text[:-_BYTES] + text[-_BYTES:].replace(_KEY.replace(b" ", b""), _KEY)


def has_a_seal(text: str) -> bool:
    return _KEY.decode() in text


def was_sealed(line: bytes) -> bool:
    """Even if a tool has written it anew."""
    return b'"crc":' in line


def is_sealed(line: bytes) -> bool:
    """And unchanged since. Give a line without its ending or any padding, here and below."""
    return line[-_BYTES:] == _SEAL % crc32(line[:-_BYTES])


def is_from_before_seals(line: bytes) -> bool:
    """Whether it is a trace as the releases without seals wrote one."""
    return bool(_OLD_ENDING.search(line))


def is_broken(line: bytes, *, must_be_sealed: bool = False) -> bool:
    """Whether it has changed since it was sealed."""
    return (must_be_sealed or line.startswith(_KEY, -_BYTES)) and not is_sealed(line)
