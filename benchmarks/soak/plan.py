"""What each request of a soak does. A seed and the request's number settle all of it."""

import hashlib
import random
import re
from itertools import accumulate
from typing import Literal, NamedTuple

import msgspec

from benchmarks.relay.script import Fault, Script

Habit = Literal["reads", "stalls", "leaves_uploading", "leaves_waiting", "leaves_reading"]
Body = Literal["plain", "says_no", "packed", "too_deep", "too_large"]

MAX_BODY_BYTES = 16 << 20
_ADAPTER_LASTS = 2000  # requests
_TENANTS = 300


class Kind(NamedTuple):
    name: str
    share: float  # percent
    outcome: str  # when the engine is not being restarted
    fault: Fault = "none"
    habit: Habit = "reads"
    stream: bool = True
    body: Body = "plain"
    prompt_bytes: int = 0  # if it is not left to chance
    padding_bytes: int = 0  # in each of a few chunks


KINDS = (
    Kind("whole stream", 53, "ok"),
    Kind("not streamed", 8, "ok", stream=False),
    Kind("engine stalls", 4, "ok", "stall"),
    Kind("engine closes an idle connection", 3, "ok", "close_idle"),
    Kind("client stalls", 0.01, "ok", habit="stalls"),
    Kind("client leaves while uploading", 2, "cancelled", habit="leaves_uploading"),
    Kind("client leaves before the headers", 3, "cancelled", "hang_first", "leaves_waiting"),
    Kind("client leaves a plain call", 1, "cancelled", "hang_first", "leaves_waiting", False),
    Kind("client leaves mid-stream", 8, "cancelled", "hang", "leaves_reading"),
    Kind("engine refuses", 2.5, "client_error", "refuse"),
    Kind("engine resets before the headers", 2, "engine_error", "reset_first"),
    Kind("engine sends an error event", 3, "engine_error", "error_event"),
    Kind("engine resets mid-stream", 3, "truncated", "reset"),
    Kind("engine closes mid-event", 3, "truncated", "cut"),
    Kind("engine goes silent", 0.1, "timeout", "hang"),
    Kind("engine never answers", 0.1, "timeout", "hang_first"),
    Kind("engine ends without a finish reason", 1, "truncated", "unfinished"),
    Kind("engine aborts", 1, "truncated", "abort"),
    Kind("request says no to ids and usage", 1, "ok", body="says_no"),
    Kind("the same with a 2 MB prompt", 0.004, "ok", body="says_no", prompt_bytes=2 << 20),
    Kind("12 MB upload", 0.001, "ok", prompt_bytes=12 << 20),
    Kind("gzipped request", 1, "ok", body="packed"),
    Kind("4 MB answer, not streamed", 0.004, "ok", stream=False, padding_bytes=4 << 20),
    Kind("events of 2 MB", 0.002, "ok", padding_bytes=2 << 20),
    Kind("request nests too deeply", 0.2, "rejected", body="too_deep"),
    Kind("request is too large", 0.2, "rejected", body="too_large"),
)


_SHARES = list(accumulate(kind.share for kind in KINDS))


class Plan(NamedTuple):
    kind: Kind
    script: Script
    prompt_bytes: int
    asks_ids: bool
    leaves_after: int  # tokens with text
    leaves_by_reset: bool

    def request(self) -> bytes:
        kind = self.kind
        more: dict[str, object] = {"user": f"team-{self.script.seed % _TENANTS}"}
        if self.asks_ids or kind.body == "says_no":
            more["return_token_ids"] = self.asks_ids
        if kind.body == "says_no":
            more |= {"include_reasoning": False, "stream_options": {"include_usage": False}}
        if kind.body == "too_deep":
            more["deep"] = msgspec.Raw(b"[" * 300 + b"]" * 300)
        packed = kind.body == "packed"
        whole = self.script.request(self.prompt_bytes, stream=kind.stream, more=more, packed=packed)
        if kind.body == "too_large":
            return re.sub(
                rb"content-length: \d+", b"content-length: %d" % (MAX_BODY_BYTES + 1), whole
            )
        return whole

    def prompt_hash(self) -> str:
        """No two prompts are alike, so this finds the request's trace."""
        messages = msgspec.json.encode(self.script.messages(self.prompt_bytes))
        return hashlib.sha256(messages).hexdigest()[:32]


def plan(seed: int, number: int) -> Plan:
    rng = random.Random(f"{seed}/{number}")
    # Each kind comes once at the start, however rare it is.
    [kind] = KINDS[number : number + 1] or rng.choices(KINDS, cum_weights=_SHARES)
    stalls = kind.habit == "stalls"
    chunk_tokens = rng.choice((1, 1, 1, 3))
    longest = 2 if kind.padding_bytes else rng.choices((8, 200), (99, 1))[0]
    chunks = 200 if stalls else rng.randint(2, longest)
    script = Script(
        tokens=chunks * chunk_tokens,
        seed=number,
        step_ms=0 if stalls else rng.choice((0, 0, 0, 1)),
        chunk_tokens=chunk_tokens,
        silent_every=rng.choice((0, 2, 7)),
        # More than the kernel's socket buffers hold, so that the proxy itself must stop reading.
        padding_bytes=40_000 if stalls else kind.padding_bytes,
        fault=kind.fault,
        fault_after=rng.randrange(1, chunks) * chunk_tokens,
        stall_ms=rng.randint(10, 150),
        adapter=1 + number // _ADAPTER_LASTS if rng.random() < 0.05 else 0,
    )
    return Plan(
        kind,
        script,
        prompt_bytes=kind.prompt_bytes or rng.choices((100, 4000, 128 << 10), (90, 9.9, 0.1))[0],
        # The proxy adds nothing to a packed body.
        asks_ids=kind.body == "packed" or (kind.body == "plain" and rng.random() < 0.3),
        leaves_after=rng.randint(1, script.text(0, script.fault_after).count("~")),
        leaves_by_reset=rng.random() < 0.5,
    )
