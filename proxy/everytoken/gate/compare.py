"""Judges a candidate against a baseline: the runs by their gate, and then their accuracy."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from everytoken.gate import workload
from everytoken.gate.accuracy import AccuracyVerdict, judge_accuracy
from everytoken.gate.contest import judge_contest
from everytoken.gate.gate import CONTEST, SERVICE, Gate, service_gate
from everytoken.gate.likeness import Pairing
from everytoken.gate.matching import Runs
from everytoken.gate.outputs import LISTED, Decode, compare_outputs
from everytoken.gate.service.judge import judge_service
from everytoken.gate.summary import summarize
from everytoken.gate.verdict import WOULD_FAIL, Comparison, Judgement
from everytoken.store.accuracy import AccuracyResult
from everytoken.store.run import TIER_RANGES, Run

_CAUSES = 20
_JUDGES: dict[str, Callable[[Runs, Any, Pairing], Judgement]] = {
    SERVICE: judge_service,
    CONTEST: judge_contest,
}


class Measured(NamedTuple):
    """Two results of `everytoken accuracy`."""

    baseline: AccuracyResult
    candidate: AccuracyResult


def _add_accuracy(
    judgement: Judgement, measured: Measured | None, gate: Gate
) -> AccuracyVerdict | None:
    if measured is None:
        required = "accuracy: the gate requires it, and it was not measured for both runs"
        judgement.failures += [required] * gate.accuracy.required
        return None
    judged = judge_accuracy(measured.baseline, measured.candidate, gate, judgement.warnings)
    judgement.failures += judged.reasons
    before, after = (side.perplexity for side in measured)
    if math.isinf(gate.accuracy.perplexity_rise):
        if (
            change := judged.perplexity
        ) and change.change > service_gate().accuracy.perplexity_rise:
            values = f"from {change.baseline:.4g} to {change.candidate:.4g}"
            judgement.advice.append(f"perplexity rose by {change.change:.1%}, {values}")
        if judged.coefficient is None:
            judgement.warnings.append(
                "perplexity is shown but not judged: the gate has no perplexity_rise"
            )
    elif before and before.value and after and after.value is None:  # its logprobs are no numbers
        cause = next(iter(after.errors), "no answer")
        judgement.doubts.append(
            f"the candidate's perplexity is missing ({cause}): measure it again"
        )
    return judged


def _conclude(
    judgement: Judgement, gate: Gate, measured: Measured | None, **facts: Any
) -> Comparison:
    """`facts` are the keys that describe the runs."""
    accuracy = _add_accuracy(judgement, measured, gate)
    failures, doubts = judgement.failures, judgement.doubts
    result = Comparison(
        verdict="fail" if failures else "unknown" if doubts else "pass",
        reasons=failures or doubts,
        coverage=judgement.coverage,
        gate=gate.name,
        base=gate.base,
        speed=judgement.speed,
        tiers=judgement.tiers,
        models=judgement.models,
        groups=judgement.groups,
        tpot=judgement.tpot,
        accuracy=accuracy,
        warnings=[
            *(f"{WOULD_FAIL}: {line}" for line in judgement.advice),
            *judgement.warnings,
            *(f"too little evidence: {doubt}" for doubt in doubts if failures),
        ],
        **facts,
    )
    if score := judgement.score:
        coefficient = 1.0 if not accuracy or accuracy.coefficient is None else accuracy.coefficient
        result.score, result.speed_score = score.speed * coefficient, score.speed
        result.parity_score = score.parity
        if edges := score.interval:
            result.score_interval = edges[0] * coefficient, edges[1] * coefficient
    result.summary = summarize(result, judgement)
    return result


def _unseen(candidate: Run, gate: Gate) -> list[str]:
    """The traces that are lost may be just those of its failures."""
    lost, kept = candidate.ledger.mishaps, len(candidate.rows)
    if math.isfinite(lost) and lost <= gate.limits.completion_drop * (kept + lost):
        return []
    count = f"{lost:,.0f}" if math.isfinite(lost) else "an unknown number"
    return [
        f"{count} of the candidate's traces were dropped, damaged, taken out or lost in a kill, "
        "and they may be of failures: record it again, into a new folder"
    ]


def compare(
    runs: Runs,
    gate: Gate,
    measured: Measured | None = None,
    *,
    decode: Decode | None = None,
    listed: int = LISTED,
) -> Comparison:
    """`decode` gives changed answers as text, and `listed` is how many to show at most."""
    pairing = Pairing(runs, decode)
    judgement = _JUDGES[gate.base](runs, gate, pairing)
    judgement.doubts[:0] = _unseen(runs.candidate, gate)
    judgement.warnings[:0] = runs.warnings + workload.run_differences(*runs.both)
    tiers = gate.named_ranges or TIER_RANGES
    return _conclude(
        judgement,
        gate,
        measured,
        baseline=runs.baseline.name,
        candidate=runs.candidate.name,
        selection=runs.baseline.selection,
        paired_by=runs.paired_by,
        outputs=compare_outputs(runs, pairing, tiers, decode=decode, listed=listed),
        causes=dict(runs.candidate.causes.most_common(_CAUSES)),
    )


def compare_accuracy_alone(measured: Measured, gate: Gate, *, names: tuple[str, str]) -> Comparison:
    nothing = Judgement(models={} if gate.base == SERVICE else None)
    return _conclude(nothing, gate, measured, baseline=names[0], candidate=names[1])
