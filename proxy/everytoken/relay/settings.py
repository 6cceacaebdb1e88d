"""The relay's settings and their defaults."""

import os
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import quote, urlsplit

from everytoken.errors import UserError

_MIB = 1 << 20
_UNIX = "unix://"
_LONGEST_SOCKET_PATH = 107


@dataclass(frozen=True)
class Settings:
    always_ids: bool = False
    ask_usage: bool = False
    hash_prompts: bool = False
    capture: str | None = None  # it implies `ask_usage`, and keeps sessions
    forward: tuple[str, ...] = ()
    root_path: str = ""
    engine_metrics: bool = False
    max_gap_s: float | None = None  # which the engine should have
    max_body_bytes: int = 64 * _MIB
    max_event_bytes: int = 64 * _MIB
    max_buffered_bytes: int = 256 * _MIB
    max_json_depth: int = 256
    max_streams: int = 8192
    max_connections: int = 16384
    connect_timeout_s: float = 10.0
    upload_timeout_s: float = 120.0
    # An answer that is not streamed is silent until its end: 32K tokens take a DCU 40 minutes.
    engine_timeout_s: float = 3600.0
    stall_timeout_s: float = 600.0
    drain_timeout_s: float = 30.0


class Upstream(NamedTuple):
    """Where the engine is."""

    scheme: str
    host: str
    port: int
    authority: str  # the Host header
    prefix: str  # any path before /v1
    socket_path: str | None = None

    @property
    def url(self) -> str:
        return f"{self.scheme}://{self.authority}{self.prefix}"

    @property
    def name(self) -> str:
        """For messages. Some gateways keep a key in the path, so that is left out."""
        if self.socket_path:
            return f"unix://{self.socket_path}"
        return f"{self.scheme}://{self.authority}"


def parse_upstream(url: str) -> Upstream:
    if url.startswith(_UNIX):
        path = url.removeprefix(_UNIX)
        if not 0 < len(os.fsencode(path)) <= _LONGEST_SOCKET_PATH or "\0" in path:
            raise UserError(
                f"--upstream {url!r} needs a socket's path of at most {_LONGEST_SOCKET_PATH} bytes,"
                " such as unix:///run/vllm.sock"
            )
        return Upstream("http", "localhost", 0, "localhost", "", socket_path=path)
    # No message quotes the URL, which may hold a key.
    if "@" in url:
        raise UserError("--upstream takes no user or password: clients send their own API key")
    advice = "--upstream is not a URL such as http://127.0.0.1:8001, without a query"
    try:
        parts = urlsplit(url.strip())
        port, authority = parts.port, parts.netloc.encode("idna").decode()
    except ValueError:
        raise UserError(f"{advice}: its host or port is not valid") from None
    is_http = parts.scheme in ("http", "https")
    if not is_http or not parts.hostname or " " in authority or parts.query or parts.fragment:
        raise UserError(advice)
    prefix = quote(parts.path.rstrip("/").removesuffix("/v1"), safe="/%")
    port = port or (443 if parts.scheme == "https" else 80)
    return Upstream(parts.scheme, parts.hostname, port, authority, prefix)
