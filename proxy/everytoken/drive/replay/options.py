"""What a replay is asked to do, and why it may leave a request out."""

import enum
from dataclasses import dataclass, field

from everytoken.selection import EVERYTHING, Selection

MOONCAKE_BLOCK_TOKENS = 512


class TimeUnit(str, enum.Enum):
    S = "s"
    MS = "ms"
    US = "us"
    NS = "ns"

    @property
    def per_s(self) -> int:
        return {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}[self.value]


@dataclass(frozen=True, kw_only=True)
class Options:
    chosen: Selection = EVERYTHING
    sample: float | None = None  # a share of the sessions
    speed: float = 1.0
    concurrency: int | None = None  # in place of the recorded times
    engines: int | None = None  # behind the URLs, if not one for each
    headers: dict[str, str] = field(default_factory=dict, repr=False)  # as `parse_headers` gives
    model: str | None = None
    greedy: bool = False
    allow_tools: bool = False
    allow_urls: bool = False
    scale: float = 1.0  # of the lengths of shapes
    block_tokens: int | None = None  # of a Mooncake trace, if not its format's own
    time_unit: TimeUnit | None = None  # the same
    timeout_s: float = 3600.0
    salt: str = ""  # runs with different salts share nothing in the engine's cache

    @property
    def load(self) -> str:
        if self.concurrency:
            return f"concurrency={self.concurrency}"
        return "recorded" if self.speed == 1 else f"speed={self.speed:g}"


class Skip(enum.Enum):
    """Each value completes "3 requests ..."."""

    REFUSED = "were refused when recorded, perhaps for their key, and are never sent with yours"
    TOOLS = "would run a tool on the server (--allow-tools sends them)"
    URLS = "would have the engine fetch a URL (--allow-urls sends them)"
    STORED = "need responses or files that the old engine stored"
    TOO_LONG = "do not fit the engine's context (--scale shortens all requests)"
    NO_BODY = "have no body in the recording: it was dropped, damaged, or not JSON"
    NO_LENGTH = "have no prompt length in the recording, as when the engine refused them"
