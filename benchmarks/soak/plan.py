"""What each request of a soak does. A seed and the request's number settle all of it."""

import hashlib
import random
from typing import Literal, NamedTuple

import msgspec

from benchmarks.relay.script import Fault, Script

Habit = Literal["reads", "stalls", "leaves_uploading", "leaves_waiting", "leaves_reading"]


class Kind(NamedTuple):
    name: str
    share: float  # percent
    outcome: str  # when the engine is not being restarted
    fault: Fault = "none"
    habit: Habit = "reads"
    stream: bool = True


KINDS = (
    Kind("whole stream", 57, "ok"),
    Kind("not streamed", 8, "ok", stream=False),
    Kind("engine stalls", 4, "ok", "stall"),
    Kind("engine closes an idle connection", 3, "ok", "close_idle"),
    Kind("client stalls", 0.3, "ok", habit="stalls"),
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
)


class Plan(NamedTuple):
    kind: Kind
    script: Script
    prompt_bytes: int
    asks_ids: bool
    leaves_after: int  # tokens with text
    leaves_by_reset: bool

    def request(self) -> bytes:
        return self.script.request(self.prompt_bytes, stream=self.kind.stream, ids=self.asks_ids)

    def prompt_hash(self) -> str:
        """No two prompts are alike, so this finds the request's trace."""
        messages = msgspec.json.encode(self.script.messages(self.prompt_bytes))
        return hashlib.sha256(messages).hexdigest()[:32]


def plan(seed: int, number: int) -> Plan:
    rng = random.Random(f"{seed}/{number}")
    [kind] = rng.choices(KINDS, [kind.share for kind in KINDS])
    stalls = kind.habit == "stalls"
    chunk_tokens = rng.choice((1, 1, 1, 3))
    chunks = 200 if stalls else rng.randint(2, 48)
    script = Script(
        tokens=chunks * chunk_tokens,
        seed=number,
        step_ms=0 if stalls else rng.choice((0, 0, 1, 2)),
        chunk_tokens=chunk_tokens,
        silent_every=rng.choice((0, 2, 7)),
        # More than the kernel's socket buffers hold, so that the proxy itself must stop reading.
        padding_bytes=40_000 if stalls else 0,
        fault=kind.fault,
        fault_after=rng.randrange(1, chunks) * chunk_tokens,
        stall_ms=rng.randint(10, 150),
    )
    return Plan(
        kind,
        script,
        prompt_bytes=rng.choices((100, 4000, 128 * 1024), (80, 19, 1))[0],
        asks_ids=rng.random() < 0.3,
        leaves_after=rng.randint(1, script.text(0, script.fault_after).count("~")),
        leaves_by_reset=rng.random() < 0.5,
    )
