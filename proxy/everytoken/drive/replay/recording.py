"""What is replayed: requests in an index, and the body to send for each."""

import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from everytoken.drive.replay.options import Options, Skip
from everytoken.drive.replay.prefixes import is_material
from everytoken.drive.replay.tokens import scaled
from everytoken.errors import UserError
from everytoken.store.captures.blocks import BLOCK_TOKENS
from everytoken.store.captures.format import Entry
from everytoken.store.captures.index import Index, Stored
from everytoken.store.replayed import is_in_sample


class Target(NamedTuple):
    """What the engine says of itself."""

    models: dict[str, int | None]  # the context of each, in tokens
    vllm_version: str | None = None
    is_behind_a_proxy: bool = False  # ours names each request, as gateways do, and vLLM does not

    def model_for(self, entry: Entry, options: Options) -> str:
        """A Mooncake trace names no model."""
        return options.model or entry.alias or entry.model or next(iter(self.models), "")

    @property
    def salts_messages(self) -> bool:
        """Whether /v1/messages takes a `cache_salt`. Older ones ignore it in silence."""
        return tuple(map(int, re.findall(r"\d+", self.vllm_version or "")[:2])) >= (0, 35)


class Outgoing(NamedTuple):
    entry: Entry
    endpoint: str
    body: bytes
    answer_key: bytes | None = None
    is_sampled: bool = False
    is_marked: bool = False  # its prompt was altered, for want of a salt
    lacks_ids: bool = False  # a shape whose prefixes are an estimate
    lacks_prefix: bool = False  # the replay cannot offer the cache what the recording did
    keeps_time: bool = False  # a later turn that is due at its own time, and not after a pause

    def lost_hits(self, cached_tokens: int | None) -> bool:
        """The engine's own count may show that nothing was lost after all."""
        if not self.lacks_prefix or self.entry.cached_tokens is None:
            return self.lacks_prefix
        return is_material(self.entry, offered_tokens=cached_tokens or 0)


def output_tokens_of(entry: Entry, options: Options) -> int:
    return max(1, scaled(math.ceil(entry.output_tokens / entry.choices), options.scale))


def shape_body(
    entry: Entry, prompts: list[list[int]], *, answer_token: int, model: str, options: Options
) -> bytes:
    fields: dict[str, Any] = {
        "model": model,
        "prompt": prompts[0] if len(prompts) == 1 else prompts,
        # The client left before the end, so there must be more to come when the replay does.
        "max_tokens": output_tokens_of(entry, options)
        + (entry.outcome == "cancelled") * BLOCK_TOKENS,
        "stream": entry.stream,
        "ignore_eos": True,
        "allowed_token_ids": [answer_token],
        "temperature": 0,
    }
    if (choices := entry.choices // len(prompts)) > 1:
        fields |= {"n": choices, "temperature": 1}
    if entry.priority is not None and not entry.priority_in_header:
        fields["priority"] = entry.priority
    if entry.tenant is not None and entry.tenant_source == "user":
        fields["user"] = entry.tenant
    return msgspec.json.encode(fields)


class Recording(ABC):
    """Blocks, and belongs to one thread at a time."""

    has_clock = True  # whether the requests' times are those of a real load

    def __init__(self, runs: Sequence[Path], index: Index, *, made_at: float) -> None:
        self.name = ", ".join(map(str, runs))
        self.index = index
        self.made_at = made_at
        self.modes: Counter[str] = Counter()
        self.models: set[str] = set()
        self.first_s, self.last_s = math.inf, -math.inf  # arrivals
        self.served = 0  # the chosen requests, less those that were refused for their key
        self.share = 1.0  # of all such requests in the chosen period
        self.replicas = 1  # that served at the same time
        self._replica_of: dict[str | None, int] = {}  # by instance

    def close(self) -> None:
        self.index.close()

    @abstractmethod
    def prepare(self, stored: Stored, *, options: Options, target: Target) -> Outgoing | Skip: ...

    def is_refused(self, entry: Entry) -> bool:
        """Whether the engine may have refused its key. Ours must not then let it in."""
        return False

    def replica_of(self, entry: Entry) -> int:
        return self._replica_of[entry.instance]

    def _choose(self, options: Options) -> None:
        """Leave in the index only what is asked for, and note what the whole load was."""
        spans: dict[str | None, tuple[float, float]] = {}
        left_out = 0
        for stored in self.index.by_arrival():
            entry = stored.entry
            first_s, last_s = spans.get(entry.instance, (entry.started_at, -math.inf))
            spans[entry.instance] = first_s, max(last_s, entry.started_at + entry.duration_s)
            if not options.chosen.holds(entry.started_at, entry.tenant) or not is_in_sample(
                options.sample or 1, id=entry.id, tenant=entry.tenant, session=entry.session
            ):
                self.index.remove(stored)
                left_out += not self.is_refused(entry)
                continue
            self.served += not self.is_refused(entry)
            self.modes[entry.mode] += 1
            if entry.outcome == "ok" and entry.model:
                self.models.add(entry.alias or entry.model)
            self.first_s, self.last_s = min(self.first_s, entry.started_at), entry.started_at
        if not self.index.requests:
            sample = f" in a --sample of {options.sample:g}" if options.sample else ""
            chosen = options.chosen.describe() or "requests"
            raise UserError(f"{self.name} holds no captured {chosen}{sample}")
        self.share = self.served / (self.served + left_out) if left_out else 1.0
        self._find_replicas(spans)

    def _find_replicas(self, spans: dict[str | None, tuple[float, float]]) -> None:
        """A proxy that restarts is another instance of the same replica. `spans` are by start."""
        covered_s, reached_s = 0.0, -math.inf
        for first_s, last_s in spans.values():
            covered_s += max(0.0, last_s - max(first_s, reached_s))
            reached_s = max(reached_s, last_s)
        served_s = sum(last_s - first_s for first_s, last_s in spans.values())
        self.replicas = max(1, round(served_s / covered_s)) if covered_s else 1
        free_at_s = [-math.inf] * self.replicas
        for instance, (_, last_s) in spans.items():
            replica = self._replica_of[instance] = free_at_s.index(min(free_at_s))
            free_at_s[replica] = max(free_at_s[replica], last_s)
