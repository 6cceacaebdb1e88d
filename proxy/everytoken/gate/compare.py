"""Judges a candidate against a baseline, under either kind of gate."""

import math
from typing import NamedTuple

from everytoken.gate import workload
from everytoken.gate.accuracy import AccuracyVerdict, judge_accuracy
from everytoken.gate.contest import ContestJudgement, with_tiers
from everytoken.gate.gate import ContestGate, Gate, ServiceGate, contest_gate, service_gate
from everytoken.gate.matching import Runs
from everytoken.gate.outputs import LISTED, Decode, compare_outputs
from everytoken.gate.service.judge import ServiceJudgement
from everytoken.gate.summary import summarize
from everytoken.gate.verdict import WOULD_FAIL, Comparison
from everytoken.report.figures import by_tier
from everytoken.store.accuracy import AccuracyResult
from everytoken.store.run import TIER_RANGES, Run

_CAUSES = 20


class Measured(NamedTuple):
    """Two results of `everytoken accuracy`."""

    baseline: AccuracyResult
    candidate: AccuracyResult


def default_gate(baseline: Run, candidate: Run) -> tuple[ContestGate | ServiceGate, str]:
    """The gate for runs that were given none, and why."""
    if any(run.is_capture or run.replay for run in (baseline, candidate)):
        return service_gate(), "a run is a capture or a replay"
    contest = contest_gate()
    if by_tier(baseline).keys() >= contest.tiers.keys():
        return contest, "the baseline has the contest's three tiers"
    return service_gate(), "the baseline lacks some of the contest's three tiers"


def _accuracy(
    measured: Measured | None, gate: Gate, warnings: list[str]
) -> tuple[AccuracyVerdict | None, list[str]]:
    """Also returns why it fails."""
    if measured:
        judged = judge_accuracy(measured.baseline, measured.candidate, gate, warnings)
        return judged, judged.reasons
    required = "accuracy: the gate requires it, and it was not measured for both runs"
    return None, [required] * gate.accuracy.required


def _perplexity_warnings(judged: AccuracyVerdict | None, gate: Gate) -> list[str]:
    """What `service` would fail, of a perplexity that this gate does not limit."""
    most = service_gate().accuracy.perplexity_rise
    perplexity = judged.perplexity if judged else None
    if not perplexity or perplexity.change <= most or math.isfinite(gate.accuracy.perplexity_rise):
        return []
    values = f"from {perplexity.baseline:.4g} to {perplexity.candidate:.4g}"
    return [f"{WOULD_FAIL}: perplexity rose by {perplexity.change:.1%}, {values}"]


def _lost_perplexity(measured: Measured | None) -> list[str]:
    """A candidate whose logprobs are not numbers has no perplexity, which is no pass."""
    before, after = (side.perplexity for side in measured) if measured else (None, None)
    if before and before.value and after and after.value is None:
        return [f"the candidate's perplexity is missing: {next(iter(after.errors), 'no answer')}"]
    return []


def compare(
    runs: Runs,
    gate: ContestGate | ServiceGate,
    measured: Measured | None = None,
    *,
    decode: Decode | None = None,
    listed: int = LISTED,
) -> Comparison:
    """`decode` gives changed answers as text, and `listed` is how many to show at most."""
    if isinstance(gate, ContestGate):
        gate = with_tiers(gate, runs)
    outputs = compare_outputs(runs, gate.named_ranges or TIER_RANGES, decode=decode, listed=listed)
    accuracy_warnings: list[str] = []
    accuracy, inaccurate = _accuracy(measured, gate, accuracy_warnings)
    result = Comparison(
        verdict="pass",
        reasons=[],
        gate=gate.name,
        base="contest" if isinstance(gate, ContestGate) else "service",
        baseline=runs.baseline.name,
        candidate=runs.candidate.name,
        selection=runs.baseline.selection,
        paired_by=runs.paired_by,
        accuracy=accuracy,
        outputs=outputs,
        causes=dict(runs.candidate.causes.most_common(_CAUSES)),
        warnings=runs.warnings + workload.run_differences(*runs.both),
    )
    service = ServiceJudgement(
        runs, gate if isinstance(gate, ServiceGate) else service_gate(), outputs
    )
    result.speed = service.speed()
    doubts, advice = [], []
    if isinstance(gate, ServiceGate):
        result.reasons = service.failures + inaccurate
        doubts = service.doubts + _lost_perplexity(measured)
        result.tiers, result.models, result.tpot = service.tiers(), service.models(), service.tpot()
        result.warnings += service.warnings()
    else:
        contest = ContestJudgement(runs, gate)
        coefficient = 1.0 if not accuracy or accuracy.coefficient is None else accuracy.coefficient
        result.reasons = contest.reasons + inaccurate
        result.tiers, result.tpot = contest.tiers, contest.tpot
        result.speed_score, result.parity_score = contest.speed_score, contest.parity_score
        result.score = contest.speed_score * coefficient
        result.score_interval = contest.score_interval(coefficient)
        advice = [f"{WOULD_FAIL}: {failure}" for failure in service.failures]
        advice += _perplexity_warnings(accuracy, gate)
        result.warnings += contest.warnings
    result.warnings = advice + result.warnings + accuracy_warnings
    if result.reasons:
        result.verdict = "fail"
        result.warnings += [f"too little evidence: {doubt}" for doubt in doubts]
    elif doubts:
        result.verdict, result.reasons = "unknown", doubts
    result.summary = summarize(
        result,
        service_would_fail=bool(advice),
        is_noisy=isinstance(gate, ServiceGate) and bool(service.noise),
        has_changed_behaviour=service.has_changed_behaviour,
    )
    return result


def compare_accuracy_alone(
    measured: Measured, gate: ContestGate | ServiceGate, *, names: tuple[str, str]
) -> Comparison:
    warnings: list[str] = []
    judged = judge_accuracy(measured.baseline, measured.candidate, gate, warnings)
    is_service = isinstance(gate, ServiceGate)
    advice = [] if is_service else _perplexity_warnings(judged, gate)
    if judged.coefficient is None and math.isinf(gate.accuracy.perplexity_rise):
        warnings.append("perplexity is shown but not judged: the gate has no perplexity_rise")
    doubts = _lost_perplexity(measured) if is_service and not judged.reasons else []
    result = Comparison(
        verdict="unknown" if doubts else judged.verdict,
        reasons=doubts or judged.reasons,
        gate=gate.name,
        base="service" if is_service else "contest",
        baseline=names[0],
        candidate=names[1],
        models={} if is_service else None,
        accuracy=judged,
        warnings=advice + warnings,
    )
    result.summary = summarize(result, service_would_fail=bool(advice))
    return result
