"""The API keys in a request's headers."""

from everytoken.meter.observer import Headers

KEY_HEADERS = (b"authorization", b"x-api-key", b"api-key")
_SHORTEST_KEY = 12  # a shorter one, such as EMPTY, may be in a text by chance


def key_in(headers: Headers) -> bytes | None:
    """The same key is the same tenant, whichever SDK's header carries it."""
    for name in KEY_HEADERS:
        words = next((value for each, value in headers if each == name), b"").split()
        if key := b" ".join(words[1:] if words and words[0].lower() == b"bearer" else words):
            return key
    return None


def keys_in(headers: Headers, *, shortest: int = _SHORTEST_KEY) -> list[bytes]:
    """The request's own, which nothing may keep."""
    keys = (key_in([header]) or b"" for header in headers if header[0] in KEY_HEADERS)
    return [key for key in keys if len(key) >= shortest]
