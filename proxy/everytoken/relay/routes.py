"""Which paths reach the engine.

vLLM's API key guards /v1 alone, and its control routes are open, so all else stays here.
"""

import re
from collections.abc import Iterable

from everytoken.errors import UserError

OWN_PATHS = ("/metrics", "/metrics/engine", "/livez", "/readyz")
_FORWARDED = ("/v1/*", "/health", "/ping", "/version", "/tokenize", "/detokenize")
# What some server between here and the engine might resolve, decode again or cut the path at.
_TRICK = re.compile(r"/\.\.?(?:/|$)|//|[\\%;?#\x00-\x1f\x7f]")


class Routes:
    def __init__(self, extra: Iterable[str] = ()) -> None:
        listed = [*_FORWARDED, *extra]
        for path in listed:
            if not path.startswith("/") or "*" in path.removesuffix("/*") or _TRICK.search(path):
                raise UserError(f"--forward {path!r} is not a path such as /score or /rerank/*")
            if path in OWN_PATHS:
                raise UserError(f"--forward {path}: the proxy serves that path itself")
        self._exact = frozenset(listed)
        self._prefixes = tuple(path[:-1] for path in listed if path.endswith("/*"))

    def forwards(self, path: str, raw_path: bytes) -> bool:
        """`path` is `raw_path` decoded. The engine gets the raw one, so both must be allowed."""
        raw = raw_path.decode("latin-1")
        if raw in self._exact:
            return True
        return raw.startswith(self._prefixes) and not _TRICK.search(path) and path not in OWN_PATHS
