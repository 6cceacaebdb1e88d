"""What `compare` concludes. As JSON, `Comparison` is what `compare --json` prints."""

from typing import Literal

import msgspec

from everytoken.gate.accuracy import AccuracyVerdict
from everytoken.gate.changes import Change
from everytoken.gate.outputs import Outputs

Verdict = Literal["pass", "fail", "unknown"]  # the last, for too little evidence
EXIT_CODES: dict[Verdict, int] = {"pass": 0, "fail": 1, "unknown": 2}
WOULD_FAIL = "`service` would fail this"  # how such a warning begins, under `contest`


class Counts(msgspec.Struct):
    requests: int
    completed: int


class Trait(msgspec.Struct, kw_only=True):
    """A share of the answers, or for `length` their typical tokens."""

    baseline: float
    candidate: float


class TierVerdict(msgspec.Struct, kw_only=True):
    verdict: Verdict
    reasons: list[str]
    broken: list[str] = []  # the keys of `changes` and `behaviour` that failed, or `completion`
    score: float | None = None  # null, as is the weight, under `service`
    weight: float | None = None
    baseline: Counts
    candidate: Counts
    ttft_p99_limit_s: float | None
    changes: dict[str, Change]  # tokens_per_s, and ttft_, tpot_ and duration_ with p50_s and p99_s
    behaviour: dict[str, Trait] = {}


class ModelVerdict(TierVerdict, kw_only=True):
    """Its own figures are over all of its tiers."""

    tiers: dict[str, TierVerdict]


class PooledTpot(msgspec.Struct, kw_only=True):
    verdict: Verdict | None  # null where there was no TPOT to judge
    limit_s: float | None
    p99_s: Change


class Comparison(msgspec.Struct, kw_only=True):
    summary: str = ""
    schema: int = 1
    verdict: Verdict
    reasons: list[str]  # why it did not pass; empty for a pass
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
    tpot: PooledTpot | None = None
    accuracy: AccuracyVerdict | None = None
    outputs: Outputs | None = None
    causes: dict[str, int] = {}  # why the candidate's requests failed
    warnings: list[str]
