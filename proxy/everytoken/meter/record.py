"""What is known about one request. As JSON, a record is one line of a trace file."""

import re
from typing import Literal

import msgspec

from everytoken.meter.outcome import Error as Error
from everytoken.meter.outcome import Outcome as Outcome
from everytoken.wire.reading import CONTENT as CONTENT
from everytoken.wire.reading import REASONING as REASONING
from everytoken.wire.reading import SILENT as SILENT
from everytoken.wire.reading import TOOL_CALL as TOOL_CALL

SCHEMA = 1

is_key_hash = re.compile(r"key-[0-9a-f]{16}").fullmatch  # of a tenant

# `chunks` is the last resort, a lower bound: one token for each chunk that showed something.
CountSource = Literal["ids", "usage", "chunks"]


class ToolCall(msgspec.Struct, kw_only=True, gc=False):
    """Never its arguments."""

    name: str | None  # None if it had none, or text that is no tool's name
    valid: bool | None  # it is an offered tool, and got a JSON object with the required members


class Choice(msgspec.Struct, kw_only=True, gc=False):
    """One generated sequence. The `chunk_` fields have an entry per chunk that carried tokens.

    A response that was not streamed has no chunks, but may have ids.
    """

    index: int
    output_tokens: int
    finish_reason: str | None = None
    tpot_s: float | None = None
    chunk_at_us: list[int] = []  # from the request's arrival
    chunk_tokens: list[int] = []
    chunk_kinds: str = ""  # a letter each: CONTENT, REASONING, TOOL_CALL or SILENT
    token_ids: list[int] | None = None
    # False if tokens went unseen, so that the gaps between chunks are not those between tokens.
    gaps_observed: bool = True
    # The rest are None unless the request ended well, and all of its words were read.
    showed: str | None = None  # which of REASONING, CONTENT and TOOL_CALL it has, streamed or not
    tool_calls: list[ToolCall] | None = None
    digest: str | None = None  # see `meter.answer`
    sketch: str | None = None


class Engine(msgspec.Struct, frozen=True, gc=False):
    """The engine that answered, by its own word."""

    name: str | None = None
    version: str | None = None


class Record(msgspec.Struct, kw_only=True, gc=False):
    """One request. It never holds text of the prompt or the answer, nor a key."""

    schema: int = SCHEMA
    id: str
    started_at: float  # Unix time of the arrival, in seconds
    endpoint: str  # the route, such as /v1/chat/completions
    model: str
    stream: bool
    outcome: Outcome | None  # None while the request is open
    status: int | None = None  # the HTTP status sent to the client
    duration_s: float
    ttft_s: float | None = None
    first_answer_s: float | None = None
    upload_s: float | None = None  # how long the proxy waited for the request's body
    held_back_s: float = 0.0  # how long a slow client kept the proxy from reading the engine
    prompt_tokens: int | None = None
    tier: str = "unknown"
    output_tokens: int = 0
    silent_tokens: int = 0
    count_source: CountSource = "chunks"
    ids_complete: bool = False
    prompt_hash: str | None = None
    misses: int = 0  # events that were forwarded but could not be measured
    error: str | None = None  # why it did not end ok: one of `Error`, which later releases extend
    unsent: bool = False  # it ended before the engine was asked
    output_unknown: bool = False  # the engine may have made tokens that it never showed
    usage_missing: bool = False  # it ended ok, without the usage that it owed
    cached_tokens: int | None = None
    queue_s: float | None = None
    fingerprint: str | None = None
    tenant: str | None = None
    session: str | None = None
    labels: dict[str, str] | None = None
    instance: str | None = None
    engine: Engine | None = None
    capture: str | None = None
    replay_of: str | None = None
    temperature: float | None = None
    max_tokens: int | None = None
    max_model_len: int | None = None  # as the engine lists it
    leg: str | None = None  # prefill or decode, for a request that crosses two engines
    engine_s: float | None = None  # its share of the time of the steps that it was in
    engine_tokens: int | None = None  # that those steps made for its longest choice
    steps_tag: int | None = None  # what those steps call it
    choices: list[Choice] = []
