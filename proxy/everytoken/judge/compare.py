"""Judges a candidate against a baseline. As JSON, `Comparison` is what `compare --json` prints."""

import math
from dataclasses import replace
from typing import Literal

import msgspec
import numpy as np

from everytoken.errors import UserError
from everytoken.judge import workload
from everytoken.judge.accuracy.result import AccuracyResult
from everytoken.judge.accuracy.verdict import AccuracyVerdict, judge_accuracy
from everytoken.judge.bootstrap import Change, interval_of, latency_changes, throughput_change
from everytoken.judge.gate import TOLERANCE, Gate, Tier
from everytoken.judge.outputs import Outputs, compare_outputs
from everytoken.judge.render.units import seconds
from everytoken.judge.report import Figures, by_tier, few_for_p99, figures_of, outcomes_of
from everytoken.judge.runs.run import Run
from everytoken.judge.stats import Floats
from everytoken.meter.formulas import UNKNOWN

Verdict = Literal["pass", "fail"]


class Counts(msgspec.Struct):
    requests: int
    completed: int


class TierVerdict(msgspec.Struct, kw_only=True):
    verdict: Verdict
    reasons: list[str]
    score: float
    weight: float
    baseline: Counts
    candidate: Counts
    ttft_p99_limit_s: float | None
    changes: dict[str, Change]  # tokens_per_s, and ttft_ and tpot_ with p50_s and p99_s


class PooledTpot(msgspec.Struct, kw_only=True):
    verdict: Verdict | None  # null where there was no TPOT to judge
    limit_s: float | None
    p99_s: Change


class Comparison(msgspec.Struct, kw_only=True):
    schema: int = 1
    verdict: Verdict
    reasons: list[str]  # why it failed; empty for a pass
    score: float | None  # the final one; null where only accuracy was compared
    score_interval: tuple[float, float] | None = None
    speed_score: float | None = None  # before accuracy
    parity_score: float | None = None  # what the baseline scores against itself
    gate: str
    baseline: str
    candidate: str
    tiers: dict[str, TierVerdict] = {}
    tpot: PooledTpot | None = None
    accuracy: AccuracyVerdict | None = None
    outputs: Outputs | None = None
    warnings: list[str]


def _verdict(reasons: list[str]) -> Verdict:
    return "fail" if reasons else "pass"


def _check_p99(
    name: str, p99: Change, ratio: float, most_s: float
) -> tuple[float | None, list[str]]:
    """The limit in force, and the reason if the candidate is not within it."""
    if math.isinf(ratio) and math.isinf(most_s):
        return None, []
    if p99.candidate is None or (p99.baseline is None and not math.isinf(ratio)):
        side = "candidate" if p99.candidate is None else "baseline"
        return None, [f"the {side} has no {name} P99: it needs streamed requests"]
    relative_s = ratio * p99.baseline if p99.baseline else math.inf
    limit_s = min(relative_s, most_s)
    if p99.candidate <= limit_s * (1 + TOLERANCE):
        return limit_s, []
    reason = f"{name} P99 is {seconds(p99.candidate)}, over the limit of {seconds(limit_s)}"
    if relative_s < most_s:
        reason += f" ({ratio:g} times the baseline's {seconds(p99.baseline)})"
    return limit_s, [reason]


def _unusable(before: Figures, after: Figures) -> str | None:
    if not after.requests:
        return "missing from the candidate" if before.requests else "missing from both runs"
    if not after.completed:
        return f"none of the candidate's {after.requests:,} requests completed"
    if not before.completed:
        return "the baseline has no completed request to compare with"
    if not before.tokens_per_s or not after.tokens_per_s:
        return f"the {'candidate' if before.tokens_per_s else 'baseline'} has no output tokens"
    return None


def _judge_tier(
    runs: tuple[Run, Run], figures: tuple[Figures, Figures], tier: Tier, gate: Gate, seed: int
) -> tuple[TierVerdict, Floats | None]:
    """Also returns the resampled throughput ratios, from which the score's interval comes."""
    before, after = figures
    throughput, ratios = throughput_change(runs, figures, seed)
    changes = {
        "tokens_per_s": throughput,
        **latency_changes(runs, figures, "ttft"),
        **latency_changes(runs, figures, "tpot"),
    }
    if unusable := _unusable(before, after):
        limit_s, reasons = None, [unusable]
    else:
        limit_s, reasons = _check_p99(
            "TTFT",
            changes["ttft_p99_s"],
            tier.ttft_p99_ratio or gate.limits.ttft_p99_ratio,
            tier.ttft_p99_s or gate.limits.ttft_p99_s,
        )
        if 1 - after.completion / before.completion > gate.limits.completion_drop + TOLERANCE:
            reasons.append(
                f"completion fell from {before.completion:.1%} to {after.completion:.1%}, "
                f"by more than {gate.limits.completion_drop * 100:g}%"
            )
    verdict = TierVerdict(
        verdict=_verdict(reasons),
        reasons=reasons,
        score=0.0 if reasons else gate.score.of(tier.weight, throughput.change or 0),
        weight=tier.weight,
        baseline=Counts(before.requests, before.completed),
        candidate=Counts(after.requests, after.completed),
        ttft_p99_limit_s=limit_s,
        changes=changes,
    )
    return verdict, ratios


def _judge_tpot(runs: tuple[Run, Run], gate: Gate, warnings: list[str]) -> tuple[PooledTpot, str]:
    parts = [run.within(*gate.ranges) for run in runs]
    if not all(part.detailed for part in parts):
        warnings.append(
            "a bench result without --save-detailed gives no intervals, "
            "and the worst tier's TPOT P99 stands in for the pooled one"
        )
        # Like against like: if one side cannot be pooled, neither is.
        for side, part in enumerate(parts):
            batches = [replace(batch, detailed=False) for batch in part.batches]
            parts[side] = replace(part, batches=batches)
    before, after = figures_of(parts[0]), figures_of(parts[1])
    p99 = latency_changes((parts[0], parts[1]), (before, after), "tpot")["tpot_p99_s"]
    # Without a completed request every tier has failed already, and one token has no TPOT.
    one_token = all(side.output_tokens <= side.completed for side in (before, after))
    if one_token or not before.completed or not after.completed:
        return PooledTpot(verdict=None, limit_s=None, p99_s=p99), ""
    limit_s, reasons = _check_p99("TPOT", p99, gate.limits.tpot_p99_ratio, gate.limits.tpot_p99_s)
    reason = f"over all tiers, {reasons[0]}" if reasons else ""
    return PooledTpot(verdict=_verdict(reasons), limit_s=limit_s, p99_s=p99), reason


def prepare(baseline: Run, candidate: Run, gate: Gate) -> tuple[tuple[Run, Run], Gate, list[str]]:
    """The runs with their failures placed, the gate with its tiers settled, and the doubts."""
    if not outcomes_of(baseline)["ok"]:
        raise UserError(f"{baseline.path}: no request completed, so it cannot be a baseline")
    warnings = list(dict.fromkeys([*baseline.warnings, *candidate.warnings]))
    placed = []
    for run, other in ((baseline, candidate), (candidate, baseline)):
        run, guessed = workload.place_failures(run, other)
        placed.append(run)
        if guessed:
            warnings.append(
                f"{run.path}: {guessed:,} failed request(s) of unknown length "
                "count in the tier of the request nearest in time"
            )
    if not gate.tiers:
        names = [name for name in by_tier(baseline) if name != UNKNOWN]
        if not names:
            raise UserError(f"{baseline.path}: no request has a prompt length, so none has a tier")
        gate = gate.only(names)
    return (placed[0], placed[1]), gate, warnings + workload.run_differences(baseline, candidate)


def _outside_gate(runs: tuple[Run, Run], gate: Gate, warnings: list[str]) -> list[str]:
    """Warn of requests that no tier judges. Returns the reason, if they hide failures."""
    outside = outcomes_of(runs[1]).total() - outcomes_of(runs[1].within(*gate.ranges)).total()
    if outside:
        warnings.append(
            f"{outside:,} of the candidate's requests are in no tier of the gate `{gate.name}`, "
            "and are not judged; --gate FILE sets other tiers"
        )
    untiered = (outcomes_of(run.within()) for run in runs)
    before, after = (outcomes.total() - outcomes["ok"] for outcomes in untiered)
    return [f"{after:,} requests of no known tier failed"] if after > before else []


def compare(
    baseline: Run,
    candidate: Run,
    gate: Gate,
    accuracy: tuple[AccuracyResult, AccuracyResult] | None = None,
) -> Comparison:
    """`accuracy` is the baseline's result and the candidate's. Without it the score is speed's."""
    runs, gate, warnings = prepare(baseline, candidate, gate)
    tiers: dict[str, TierVerdict] = {}
    scores: list[Floats | None] = []
    completed = {}
    for seed, (name, tier) in enumerate(gate.tiers.items()):
        parts = runs[0].within(tier.prompt_tokens), runs[1].within(tier.prompt_tokens)
        figures = figures_of(parts[0]), figures_of(parts[1])
        tiers[name], ratios = _judge_tier(parts, figures, tier, gate, seed)
        if tiers[name].verdict == "pass":
            score = np.vectorize(gate.score.of)
            scores.append(None if ratios is None else score(tier.weight, ratios - 1))
        completed[name] = min(side.completed for side in figures)
        if differences := workload.tier_differences(parts, figures):
            warnings.append(f"the workloads differ in {name}: {'; '.join(differences)}")
    warnings += few_for_p99(completed)
    reasons = [f"{name}: {reason}" for name, tier in tiers.items() for reason in tier.reasons]
    tpot, too_slow = _judge_tpot(runs, gate, warnings)
    if too_slow:
        reasons.append(too_slow)
        scores.clear()
        for verdict in tiers.values():
            verdict.verdict, verdict.score = "fail", 0.0
            verdict.reasons.append(too_slow)
    reasons += _outside_gate(runs, gate, warnings)

    judged = judge_accuracy(*accuracy, gate, warnings) if accuracy else None
    if judged:
        reasons += judged.reasons
    elif gate.accuracy.required:
        reasons.append("accuracy: the gate requires it, and it was not measured for both runs")
    coefficient = judged.coefficient if judged and judged.coefficient is not None else 1.0
    speed_score = sum(tier.score for tier in tiers.values())
    drawn = [draws for draws in scores if draws is not None]
    complete = drawn and len(drawn) == len(scores)
    return Comparison(
        verdict=_verdict(reasons),
        reasons=reasons,
        score=speed_score * coefficient,
        score_interval=interval_of(np.sum(drawn, axis=0) * coefficient) if complete else None,
        speed_score=speed_score,
        parity_score=sum(gate.score.of(tier.weight, 0) for tier in gate.tiers.values()),
        gate=gate.name,
        baseline=str(baseline.path),
        candidate=str(candidate.path),
        tiers=tiers,
        tpot=tpot,
        accuracy=judged,
        outputs=compare_outputs(baseline, candidate, gate),
        warnings=warnings,
    )


def compare_accuracy_alone(
    baseline: AccuracyResult, candidate: AccuracyResult, gate: Gate, names: tuple[str, str]
) -> Comparison:
    warnings: list[str] = []
    judged = judge_accuracy(baseline, candidate, gate, warnings)
    if judged.coefficient is None and math.isinf(gate.accuracy.perplexity_rise):
        warnings.append("perplexity is shown but not judged: the gate has no perplexity_rise")
    return Comparison(
        verdict=judged.verdict,
        reasons=judged.reasons,
        score=None,
        gate=gate.name,
        baseline=names[0],
        candidate=names[1],
        accuracy=judged,
        warnings=warnings,
    )
