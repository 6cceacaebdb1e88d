"""All that is read from a request's body, as one job that a helper process can do as well."""

import zlib
from dataclasses import dataclass
from typing import NamedTuple

from everytoken.wire import effort
from everytoken.wire.jsonedit import Text
from everytoken.wire.lens import Lens
from everytoken.wire.nesting import nests_deeper
from everytoken.wire.request import Request, read_request

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_INFLATED_BYTES = 1 << 17  # at a time


class Arrival(NamedTuple):
    request: Request
    is_too_deep: bool = False
    extra: bytes = b""  # the members that the lens asks for
    lens: Lens | None = None


def _inflate(body: Text, max_bytes: int) -> Text | None:
    inflater, plain = zlib.decompressobj(_GZIP_OR_ZLIB), bytearray()
    view = memoryview(body)
    try:
        for start in range(0, len(body), _INFLATED_BYTES):
            rest: bytes | memoryview = view[start : start + _INFLATED_BYTES]
            while rest and not inflater.eof and len(plain) <= max_bytes:
                effort.skim(_INFLATED_BYTES)
                plain += inflater.decompress(rest, _INFLATED_BYTES)
                rest = inflater.unconsumed_tail
    except zlib.error:
        return None
    return plain + inflater.flush() if len(plain) <= max_bytes else None


@dataclass(frozen=True, slots=True)
class Intake:
    endpoint: str
    encoding: bytes | None  # the Content-Encoding
    max_depth: int
    max_bytes: int
    hash_prompt: bool
    lens: Lens | None = None

    def __call__(self, body: Text) -> tuple[Arrival, Text]:
        """What the body says, and the body itself."""
        return self._read(body), body

    def _read(self, body: Text) -> Arrival:
        is_packed = self.encoding not in (None, b"identity")
        plain = _inflate(body, self.max_bytes) if is_packed else body
        if plain is None:
            return Arrival(Request(self.endpoint))
        if nests_deeper(plain, self.max_depth):
            return Arrival(Request(self.endpoint), is_too_deep=True)
        request = read_request(self.endpoint, plain, hash_prompt=self.hash_prompt)
        if is_packed:  # it goes on as it came
            return Arrival(request.unchangeable())
        if self.lens is None or not request.is_read:
            return Arrival(request)
        effort.skim(len(body))
        extra, lens = self.lens.asks(request, body)
        return Arrival(request, extra=extra, lens=lens)
