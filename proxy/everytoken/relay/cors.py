"""Lets a browser read the proxy's own errors, wherever it may read the engine's answers."""

from everytoken.meter.observer import Headers
from everytoken.relay.headers import find

# An engine that allows this origin allows any.
PROBE_ORIGIN = b"http://everytoken.invalid"

_ALLOW_ORIGIN = b"access-control-allow-origin"
_KEPT = (b"access-control-allow-credentials", b"access-control-expose-headers")
_MAX_ORIGINS = 64


class Cors:
    """Remembers what the engine said to each origin."""

    def __init__(self) -> None:
        self._allowed: dict[bytes, Headers] = {}  # the most recently seen is last

    def learn(self, origin: bytes, status: int, headers: Headers) -> None:
        allowed = find(headers, _ALLOW_ORIGIN)
        if allowed in (origin, b"*"):
            key = PROBE_ORIGIN if allowed == b"*" else origin
            self._allowed.pop(key, None)
            self._allowed[key] = [header for header in headers if header[0] in _KEPT]
            if allowed == b"*":  # a browser sends no credentials there
                self._allowed[key] = [h for h in self._allowed[key] if h[0] != _KEPT[0]]
            if len(self._allowed) > _MAX_ORIGINS:
                del self._allowed[next(name for name in self._allowed if name != PROBE_ORIGIN)]
        elif status < 300:  # errors often pass by an engine's CORS layer
            self._allowed.pop(origin, None)
            self._allowed.pop(PROBE_ORIGIN, None)

    def headers_for(self, request: Headers) -> Headers:
        """Empty unless the engine is known to allow the request's origin."""
        origin = find(request, b"origin")
        kept = self._allowed.get(origin, self._allowed.get(PROBE_ORIGIN)) if origin else None
        if origin is None or kept is None:
            return []
        return [(_ALLOW_ORIGIN, origin), *kept, (b"vary", b"Origin")]

    def preflight_for(self, request: Headers) -> Headers:
        """An answer in the engine's stead, so that the request itself is sent and told why."""
        method = find(request, b"access-control-request-method")
        if not (method and (headers := self.headers_for(request))):
            return []
        if asked := find(request, b"access-control-request-headers"):
            headers.append((b"access-control-allow-headers", asked))
        return [
            *headers,
            (b"access-control-allow-methods", method),
            (b"access-control-max-age", b"0"),
        ]
