"""What a request tells the fake engine to do. It travels as the first line of the prompt."""

import gzip
from collections.abc import Mapping
from typing import Literal

import msgspec

MODEL = "Qwen/Qwen3.5-27B"
CHAT = "/v1/chat/completions"
BYTES_PER_PROMPT_TOKEN = 4

_VOCABULARY = 248_320
_PROSE = 'The report says that "demand rose" in each of the last three years, and gives no cause.\n'

Fault = Literal[
    "none",
    "refuse",  # a 400
    "reset_first",  # a TCP reset in place of the headers
    "hang_first",  # no headers, ever
    "stall",  # a pause of `stall_ms`
    "hang",
    "reset",
    "cut",  # half an event, then an orderly close
    "error_event",
    "close_idle",  # a whole answer, then the connection is closed without notice
    "unfinished",  # [DONE], with no finish reason before it
    "abort",  # the finish reason of an engine that gave up
]


class Script(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    tokens: int
    seed: int = 0
    step_ms: int = 0  # between chunks; 0 is as fast as they are read
    chunk_tokens: int = 1
    silent_every: int = 0  # each n-th token has no text
    padding_bytes: int = 0  # in each chunk
    fault: Fault = "none"
    fault_after: int = 0  # tokens
    stall_ms: int = 0
    adapter: int = 0  # a model that the engine lists from its first request, until later ones come

    @property
    def model(self) -> str:
        return f"adapter-{self.adapter}" if self.adapter else MODEL

    def ids(self, start: int, stop: int) -> list[int]:
        return [(self.seed * 31 + n * 7919) % _VOCABULARY for n in range(start, stop)]

    def text(self, start: int, stop: int) -> str:
        """Each token spells its position, so that any loss or reordering changes the text."""
        every = self.silent_every
        return "".join(f" ~{n}" for n in range(start, stop) if not every or (n + 1) % every)

    def messages(self, prompt_bytes: int = 0) -> list[dict[str, str]]:
        prose = (_PROSE * (prompt_bytes // len(_PROSE) + 1))[:prompt_bytes]
        return [{"role": "user", "content": f"{msgspec.json.encode(self).decode()}\n{prose}"}]

    def request(
        self,
        prompt_bytes: int = 0,
        *,
        stream: bool = True,
        more: Mapping[str, object] = {},
        packed: bool = False,
    ) -> bytes:
        """A whole HTTP request, with `more` fields in its body."""
        fields = {
            "model": self.model,
            "messages": self.messages(prompt_bytes),
            "max_tokens": self.tokens,
            "stream": stream,
        }
        body = msgspec.json.encode({**fields, **more})
        lines = [f"POST {CHAT} HTTP/1.1", "host: 127.0.0.1", "content-type: application/json"]
        if packed:
            body = gzip.compress(body, compresslevel=1)
            lines.append("content-encoding: gzip")
        return "\r\n".join([*lines, f"content-length: {len(body)}", "", ""]).encode() + body
