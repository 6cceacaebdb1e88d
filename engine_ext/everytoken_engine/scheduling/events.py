"""What the proxy is told. Its side of this format is `everytoken.store.steps`.

Times are seconds on the monotonic clock of the rank's process. Nothing here holds text, token ids
or a request's id: a request is known by the random tag that the proxy gave it.
"""

from typing import Literal

import msgspec

SCHEMA = 1

# What kept a request out of a step: its budget of tokens, its places, or room in the KV cache.
Limit = Literal["", "tokens", "places", "cache"]
# Why a prefix that this rank had read before was read again, or `off` if the cache was not asked.
Miss = Literal["", "evicted", "state", "draft", "off"]


class Read(msgspec.Struct, array_like=True, gc=False):
    """Part of a prompt, in one step."""

    stay: int
    tag: int
    tokens: int
    seconds: float  # by how much it made the step longer
    is_again: bool  # after a preemption


class Step(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """One step, or several in a row that only decoded, and were alike."""

    start: float
    end: float
    pace_s: float  # what it would have taken without its reads, or a freeze
    tokens: int
    count: int = 1
    decoding: int = 0
    running: int = 0
    waiting: int = 0
    cache: float = 0.0  # the share of the KV cache in use
    limit: Limit = ""
    reads: tuple[Read, ...] = ()


class Stay(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """One sequence, from joining the scheduler to leaving it. A request has one for each choice."""

    number: int
    tag: int  # 0 if it came through no proxy
    sent: float  # when the API server had tokenized it
    left: float = 0.0
    prompt_tokens: int
    output_tokens: int = 0
    cached_tokens: int | None = None  # None if it was never admitted
    seen_tokens: int = 0  # of its prompt, those that this rank had read before
    miss: Miss = ""
    engine_s: float = 0.0
    # Each is a from and a to, in turn. A second hold follows a preemption.
    holds: list[float] = []  # it had a place in the batch
    decodes: list[float] = []  # it decoded in every step


class Pacing(msgspec.Struct, kw_only=True, gc=False):
    """The pacer's limit, and how it has fared since the rank's start."""

    max_gap_s: float
    is_held: bool = True  # false while most steps are late
    steps: int = 0  # for which a stream waited
    late_steps: int = 0


class Frame(msgspec.Struct, kw_only=True, gc=False):
    """A rank's answer to one poll."""

    schema: int = SCHEMA
    run: str  # new with each start of each rank
    rank: int
    places: int  # --max-num-seqs
    block_tokens: int  # a hit of the prefix cache is a multiple of this
    now: float
    next: int  # the cursor to ask with next
    lost: int  # events that were dropped before they were fetched
    has_more: bool
    present: list[int]  # the tags whose stays are still to come
    steps: list[Step]
    stays: list[Stay]
    pacing: Pacing | None = None


class Poll(msgspec.Struct, gc=False):
    cursors: dict[str, int] = {}  # by run
    since_s: float = 0.0  # of a run with no cursor, how far back to begin
