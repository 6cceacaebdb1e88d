"""What `compare` concludes. As JSON, `Comparison` is what `compare --json` prints."""

from typing import Literal

import msgspec

from everytoken.gate.accuracy import AccuracyVerdict
from everytoken.gate.changes import Change
from everytoken.gate.outputs import Outputs

Verdict = Literal["pass", "fail", "unknown"]  # the last, for too little evidence
EXIT_CODES: dict[Verdict, int] = {"pass": 0, "fail": 1, "unknown": 2}
WOULD_FAIL = "`service` would fail this"  # how such a warning begins, under `contest`
IN_DOUBT = ", but that could be noise: record for longer"  # how such a reason ends


class Counts(msgspec.Struct):
    requests: int
    completed: int


class Trait(msgspec.Struct, kw_only=True):
    """A share of the answers, or for `length` their typical tokens."""

    baseline: float | None
    candidate: float


class Reach(msgspec.Struct, kw_only=True):
    """Of the baseline's requests. Each count is among the one before it."""

    requests: int
    sent: int  # to the candidate
    answered: int  # by the candidate, to the end
    compared: int  # word for word with the baseline's answer


class LeftOut(msgspec.Struct, kw_only=True):
    requests: int
    why: str  # completes "3 requests ..."
    is_outside: bool  # they were left out by choice, and the verdict makes no claim of them


class Coverage(Reach, kw_only=True):
    is_same_traffic: bool  # else the candidate had requests of its own
    not_sent: list[LeftOut]
    not_judged: list[str]  # what, and then why


class Breach(msgspec.Struct, kw_only=True):
    """A figure that is past its limit as measured."""

    figure: str
    status: Literal["fail", "unknown", "noise"]
    words: str
    key: str  # of the limit, in a gate file


class GroupVerdict(msgspec.Struct, kw_only=True):
    name: str
    verdict: Verdict
    reasons: list[str]
    coverage: Reach
    candidate: Counts
    lacks: list[str]  # of evidence
    breaches: list[Breach]
    within_slo: Trait | None


class TierVerdict(msgspec.Struct, kw_only=True):
    verdict: Verdict
    reasons: list[str]
    broken: list[str] = []  # the keys of `changes` and `behaviour` that failed, or `completion`
    unsure: list[str] = []  # those that are past their limits, but could be noise
    score: float | None = None  # null, as is the weight, under `service`
    weight: float | None = None
    baseline: Counts
    candidate: Counts
    ttft_p99_limit_s: float | None
    changes: dict[str, Change]  # tokens_per_s, and each latency with p50_s and p99_s
    behaviour: dict[str, Trait] = {}


class ModelVerdict(TierVerdict, kw_only=True):
    """Its own figures are over all of its tiers."""

    tiers: dict[str, TierVerdict]


class PooledTpot(msgspec.Struct, kw_only=True):
    verdict: Verdict | None  # null where there was no TPOT to judge
    limit_s: float | None
    p99_s: Change


class Score(msgspec.Struct, kw_only=True):
    """Before accuracy."""

    speed: float
    parity: float  # what the baseline scores against itself
    interval: tuple[float, float] | None


class Judgement(msgspec.Struct, kw_only=True):
    """What any gate makes of two runs, apart from their accuracy."""

    failures: list[str] = []
    doubts: list[str] = []  # why it cannot pass, though nothing fails
    advice: list[str] = []  # what `service` would fail, under another gate
    warnings: list[str] = []
    coverage: Coverage | None = None
    speed: Change | None = None
    score: Score | None = None
    tiers: dict[str, TierVerdict] = {}
    models: dict[str, ModelVerdict] | None = None
    groups: list[GroupVerdict] = []
    tpot: PooledTpot | None = None
    has_changed_behaviour: bool = False


class Comparison(msgspec.Struct, kw_only=True):
    summary: str = ""
    schema: int = 1
    verdict: Verdict
    reasons: list[str]  # why it did not pass; empty for a pass
    coverage: Coverage | None = None  # null for accuracy alone
    score: float | None = None  # the final one; null under `service`, or for accuracy alone
    score_interval: tuple[float, float] | None = None
    speed_score: float | None = None  # before accuracy
    parity_score: float | None = None  # what the baseline scores against itself
    gate: str
    base: Literal["contest", "service"]
    chosen_because: str | None = None  # null if the gate was named
    baseline: str
    candidate: str
    selection: str | None = None  # which of the baseline's requests were chosen, if not all
    paired_by: str | None = None
    speed: Change | None = None
    tiers: dict[str, TierVerdict] = {}
    models: dict[str, ModelVerdict] | None = None  # null under `contest`
    groups: list[GroupVerdict] = []  # empty under `contest`
    tpot: PooledTpot | None = None
    accuracy: AccuracyVerdict | None = None
    outputs: Outputs | None = None
    causes: dict[str, int] = {}  # why the candidate's requests failed
    warnings: list[str]
