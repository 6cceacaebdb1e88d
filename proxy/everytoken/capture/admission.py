"""Which requests belong in a recording: a replay sends them again with the operator's own key."""

import hashlib

from everytoken.meter.keys import KEY_HEADERS
from everytoken.meter.observer import Headers
from everytoken.meter.record import Record

_MOST_KEYS = 100_000


def key_mark(headers: Headers) -> bytes:
    keys = b"\n".join(value for name, value in headers if name in KEY_HEADERS)
    return hashlib.blake2b(keys, digest_size=12).digest()


class Admission:
    """The engine says who is a stranger. Where it gave no word, what it said of that key holds."""

    def __init__(self) -> None:
        self._checks_keys = False
        self._accepted: dict[bytes, None] = {}

    def admits(self, record: Record, key: bytes) -> bool:
        if record.status in (401, 403):
            self._checks_keys = True
            self._accepted.pop(key, None)
            return False
        if record.status == 200 or record.error == "engine_refused":
            self._accepted[key] = None
            if len(self._accepted) > _MOST_KEYS:
                del self._accepted[next(iter(self._accepted))]
        return key in self._accepted or not self._checks_keys
