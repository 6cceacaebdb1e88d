"""What is known of some requests' time, whether the engine told it or it was inferred."""

from collections.abc import Mapping
from typing import Final, Literal, NamedTuple, Protocol

from everytoken.explain.curve import Bools, Floats, Ints

Part = Literal["queue", "stalled"]
Cause = Literal["prefill", "recompute", "slot", "cache", "decode", "backlog", "bunching"]
Kind = Literal["prefill", "full", "cache", "decode", "paused", "freeze"]
# Blame beyond the wait itself, where several parties were each needed for it.
JOINT: Final = "joint"
Blamed = Kind | Literal["joint", "bunching"]
Doubt = Literal[  # advice.py says what each means
    "backlog", "unseen", "beside unseen", "guessed", "if cached", "beside untraced", "hidden"
]

# A culprit is a row of the evidence, or one of these.
BYPASSED = -1  # it came through no proxy
UNTRACED = -2  # it is still open, or its trace is elsewhere or gone

LEAST_WAIT_S = 0.3  # a shorter one is no incident
LEAST_FREEZE_S = 0.5
LEAST_LONG_TOKENS = 256  # a shorter prompt is not worth cutting up, however slowly it is read


class Charge(NamedTuple):
    """One stretch of a request's wait, of which `culprit` caused `seconds`. Times are Unix's."""

    culprit: int
    part: Part
    cause: Cause
    start: float
    end: float
    seconds: float


class Blame(NamedTuple):
    """A culprit may be in it more than once, and below 0 for what it passes on."""

    culprit: Ints
    seconds: Floats


class Prefills(NamedTuple):
    """The prompts that took long to read, and delayed others."""

    culprit: Ints
    start: Floats
    end: Floats
    victims: Ints
    delay_s: Floats
    later_s: Floats  # of that, through the backlog or the slower batch that it left


class Waits(NamedTuple):
    victim: Ints  # any number that tells them apart
    start: Floats
    end: Floats
    delay_s: Floats


class LongSteps(NamedTuple):
    """The usual step of the long prompts that did harm."""

    harm_s: float
    tokens: int  # of one prompt
    seconds: float
    pace_s: float
    is_paced: bool


class Symptoms(NamedTuple):
    """What advice goes by. The first three are seconds lost behind prefills."""

    queued_s: float  # behind steps that a prompt made long
    stalled_s: float  # by streams: to others a freeze is no worse than a slow answer
    starved_s: float  # queued behind a prompt that was read in many steps of the usual length
    long_s: float  # of all that prefills caused, by long prompts: short ones cannot be cut up
    crowded_s: float = 0.0  # queued because decoding took all of a step's tokens
    doubts_s: Mapping[Doubt, float] = {}  # time whose culprit token times cannot tell
    overlooked: Blame | None = None  # delay too slight to blame, which may add up
    long_steps: LongSteps | None = None  # only the engine can tell
    worst_prompt: tuple[float, int] | None = None  # without steps: its harm, and uncached tokens


class Account(Protocol):
    """Its arrays, and `victims`, have an entry for each of `rows`."""

    is_told: bool
    rank: int | None
    rows: Ints  # of the evidence
    parts: Floats  # a column for each part but `unexplained`
    paused_s: Floats
    suffered_s: Floats

    def blame(self, victims: Bools) -> dict[Blamed, Blame]: ...

    def charges(self, victim: int) -> list[Charge]: ...

    def prefills(self) -> Prefills: ...

    def waits(self) -> dict[Kind, Waits]:
        """Of the kinds that no single request causes."""

    def symptoms(self) -> Symptoms: ...
