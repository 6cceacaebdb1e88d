"""The relay's settings and their defaults."""

from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import quote, urlsplit

from everytoken.errors import UserError

_MIB = 1 << 20


@dataclass(frozen=True)
class Settings:
    always_ids: bool = False
    hash_prompts: bool = False
    forward: tuple[str, ...] = ()
    max_body_bytes: int = 64 * _MIB
    max_event_bytes: int = 64 * _MIB
    max_json_depth: int = 256
    max_streams: int = 8192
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

    @property
    def url(self) -> str:
        return f"{self.scheme}://{self.authority}{self.prefix}"


def parse_upstream(url: str) -> Upstream:
    if "@" in url:  # said without quoting the URL, which may hold a password
        raise UserError("--upstream takes no user or password: clients send their own API key")
    advice = f"--upstream {url!r} is not a URL such as http://127.0.0.1:8001"
    try:
        parts = urlsplit(url.strip())
        port, authority = parts.port, parts.netloc.encode("idna").decode()
    except ValueError as error:
        raise UserError(f"{advice}: {error}") from None
    is_http = parts.scheme in ("http", "https")
    if not is_http or not parts.hostname or " " in authority or parts.query or parts.fragment:
        raise UserError(advice)
    prefix = quote(parts.path.rstrip("/").removesuffix("/v1"), safe="/%")
    port = port or (443 if parts.scheme == "https" else 80)
    return Upstream(parts.scheme, parts.hostname, port, authority, prefix)
