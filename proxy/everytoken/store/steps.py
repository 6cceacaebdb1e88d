"""The engine's steps, as the plugin tells them and as a `.steps` file keeps them.

Times are seconds on the clock of the rank's own process.
Nothing here names a request or a tenant: a trace's `steps_tag` is the only link.
"""

from typing import Annotated

import msgspec

SCHEMA = 1

# What the readers' arrays can hold.
_Count = Annotated[int, msgspec.Meta(ge=-(2**31), le=2**31 - 1)]
_Name = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]


class Read(msgspec.Struct, array_like=True, gc=False):
    """Part of a prompt, in one step."""

    stay: _Name
    tag: _Name
    tokens: _Count
    seconds: float  # by how much it made the step longer
    is_again: bool  # after a preemption


class Step(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """One step, or `count` in a row that only decoded, and were alike."""

    start: float
    end: float
    pace_s: float  # what it would have taken without its reads, or a freeze
    tokens: int
    count: _Count = 1
    decoding: _Count = 0
    running: _Count = 0
    waiting: _Count = 0
    cache: float = 0.0  # the share of the KV cache in use
    limit: str = ""  # what kept a request out: tokens, places or cache
    reads: tuple[Read, ...] = ()


class Stay(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """One sequence, from joining the scheduler to leaving it. A request has one for each choice."""

    number: _Name
    tag: _Name  # 0 if it came through no proxy
    sent: float  # when the API server had tokenized it
    left: float = 0.0
    prompt_tokens: _Count
    output_tokens: _Count = 0
    cached_tokens: _Count | None = None  # None if it was never admitted
    seen_tokens: _Count = 0  # of its prompt, those that this rank had read before
    miss: str = ""  # why not all of those were cached: evicted, state, draft or off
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


class Frame(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """What one rank did since the frame before. As JSON, it is a line of a file."""

    schema: int
    run: str  # new with each start of each rank
    rank: _Count
    places: int  # --max-num-seqs
    block_tokens: _Count = 0  # a hit of the prefix cache is a multiple of this
    now: float
    next: int  # how many steps and stays the run has had, up to the last of these
    lost: int = 0  # of them, dropped by the engine just before these
    steps: list[Step] = []
    stays: list[Stay] = []
    pacing: Pacing | None = None  # under --max-gap
    # For the proxy alone.
    has_more: bool = False
    present: list[int] = []  # the tags whose stays are still to come
    # Added by the proxy.
    instance: str | None = None
    offset_s: float = 0.0  # a time plus this is Unix time, as traces have it


decode_frame = msgspec.json.Decoder(Frame).decode
