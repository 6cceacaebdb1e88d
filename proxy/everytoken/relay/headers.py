"""Which headers cross the proxy."""

import re
from random import getrandbits

from everytoken.export.safe_text import looks_secret, without_credentials
from everytoken.meter.keys import keys_in
from everytoken.meter.observer import Headers

REQUEST_ID = b"x-request-id"
SHARE = b"x-everytoken-share"
_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade".split()
)
# The connection to the engine sets its own, and no client names its share of prefill.
NOT_TO_ENGINE = _HOP_BY_HOP | {b"host", b"content-length", b"expect", SHARE}
_SHORTEST_KEY = 4  # a shorter one is no secret, and is part of many a name by chance
_LONGEST_WORD = 7  # a key such as `test` may be part of another word by chance
_USABLE_ID = re.compile(rb"[\w.:=+/-]{1,128}")


def end_to_end(headers: Headers, dropped: frozenset[bytes] = _HOP_BY_HOP) -> Headers:
    """Names are in lower case. `Connection` may name more headers that stop here."""
    for name, value in headers:
        if name == b"connection":
            dropped = dropped.union(token.strip() for token in value.lower().split(b","))
    return [header for header in headers if header[0] not in dropped]


def find(headers: Headers, wanted: bytes) -> bytes | None:
    for name, value in headers:
        if name == wanted:
            return value
    return None


def _holds(name: bytes, key: bytes) -> bool:
    if len(key) < _SHORTEST_KEY:
        return key == name
    if len(key) <= _LONGEST_WORD and key.isalpha():
        return key in re.split(rb"[^A-Za-z]+", name)
    return key in name


def is_credential(name: str, headers: Headers) -> bool:
    """Whether a client's name for something looks like one, or holds the request's own key."""
    sent = name.encode(errors="replace")
    return any(_holds(sent, key) for key in keys_in(headers, shortest=1)) or looks_secret(name)


def without_keys(path: str, headers: Headers) -> str:
    """A route or a model's name, with a dash for each part that is a credential."""
    for key in keys_in(headers):
        path = path.replace(key.decode(errors="replace"), "-")
    parts = (without_credentials(path) if "://" in path else path).split("/")
    return "/".join("-" if looks_secret(part) else part for part in parts)


def new_request_id() -> str:
    """As long as vLLM's own, which builds the response's `id` from it."""
    return f"{getrandbits(64):016x}"


def ensure_request_id(headers: Headers) -> str:
    """The client's request id if it is fit for a log, or a new one, added if there was none."""
    given = find(headers, REQUEST_ID)
    if (
        given is not None
        and _USABLE_ID.fullmatch(given)
        and not is_credential(given.decode(), headers)
    ):
        return given.decode()
    request_id = new_request_id()
    if given is None:
        headers.append((REQUEST_ID, request_id.encode()))
    return request_id
