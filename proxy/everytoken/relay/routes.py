"""Which paths reach the engine.

vLLM's control routes are open, and only what its API key guards is safe to forward.
"""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple
from urllib.parse import unquote

from everytoken.errors import UserError

OWN_PATHS = ("/metrics", "/metrics/engine", "/livez", "/readyz")
_FORWARDED = ("/v1/*", "/health", "/ping", "/version", "/tokenize", "/detokenize")
_GUARDED_SINCE_0_35 = ("/v2/", "/inference/", "/cohere/")
# What some server between here and the engine might resolve, decode again or cut the path at.
_TRICK = re.compile(r"/\.\.?(?:/|$)|//|[\\%;?#\x00-\x1f\x7f]")
_SESSION = re.compile(r"/sessions/([^/]+)(?=/)")
_ROOT = re.compile(r"(?:/[\w.~:@+=,-]+)+", re.ASCII)


class Target(NamedTuple):
    """A request's path, less what is meant for the proxy."""

    path: str  # decoded
    raw_path: str
    prefix: str = ""  # what was taken off
    session: str | None = None


class Routes:
    def __init__(self, extra: Iterable[str] = (), root_path: str = "") -> None:
        listed = [*_FORWARDED, *extra]
        for path in listed:
            if not path.startswith("/") or "*" in path.removesuffix("/*") or _TRICK.search(path):
                raise UserError(f"--forward {path!r} is not a path such as /score or /rerank/*")
            if path in OWN_PATHS:
                raise UserError(f"--forward {path}: the proxy serves that path itself")
        self._exact = frozenset(listed)
        self._prefixes = tuple(path[:-1] for path in listed if path.endswith("/*"))
        self._root = root = f"/{root_path.strip('/')}".rstrip("/")
        if root and (not _ROOT.fullmatch(root) or _TRICK.search(root)):
            raise UserError(f"--root-path {root_path!r} is not a path such as /llm")
        if root.split("/")[1:2] in (["v1"], ["sessions"], ["metrics"]):
            raise UserError(f"--root-path {root_path!r} would hide the proxy's own routes")

    def target(self, raw_path: bytes) -> Target:
        whole = raw = raw_path.decode("latin-1")
        if self._root and raw.startswith(f"{self._root}/"):
            raw = raw[len(self._root) :]
        session = None
        if found := _SESSION.match(raw):
            session, raw = unquote(found[1]), raw[found.end() :]
        return Target(unquote(raw), raw, whole[: -len(raw)], session)

    def forwards(self, target: Target, *, guards_more: Callable[[], bool]) -> bool:
        """The engine gets the raw path, so both spellings must be allowed.

        `guards_more` says that the engine's key guards the routes that it has since vLLM 0.35.
        """
        if target.raw_path in self._exact:
            return True
        raw = target.raw_path
        is_listed = raw.startswith(self._prefixes) or (
            raw.startswith(_GUARDED_SINCE_0_35) and guards_more()
        )
        return is_listed and not _TRICK.search(target.path) and target.path not in OWN_PATHS
