"""Turns two accuracy results into the coefficients of the score."""

import math
from statistics import fmean
from typing import Literal

import msgspec

from everytoken.errors import UserError
from everytoken.gate.gate import TOLERANCE, Gate, ServiceGate
from everytoken.store.accuracy import AccuracyResult, Perplexity, TaskResult


class TaskVerdict(msgspec.Struct, kw_only=True):
    baseline: float | None  # out of 100, over the samples that both answered
    candidate: float | None
    samples: int
    drop: float | None
    coefficient: float


class PerplexityChange(msgspec.Struct, kw_only=True):
    baseline: float
    candidate: float
    change: float
    top1_agreement: float | None


class AccuracyVerdict(msgspec.Struct, kw_only=True):
    verdict: Literal["pass", "fail"]
    reasons: list[str]
    coefficient: float | None  # the mean over the tasks; null if only perplexity was measured
    tasks: dict[str, TaskVerdict]
    perplexity: PerplexityChange | None


def _judge_task(
    name: str, before: TaskResult, after: TaskResult | None, gate: Gate, warnings: list[str]
) -> tuple[TaskVerdict, list[str]]:
    if after is not None and after.metric != before.metric:
        raise UserError(
            f"{name} was scored by {before.metric} in the baseline and by {after.metric} in the "
            "candidate: measure both from the same files, or score their predictions again"
        )
    if after is not None and not before.samples.keys() & after.samples.keys():
        raise UserError(
            f"the accuracy results have no {name} sample in common: "
            "measure both with the same files, --length and --seed"
        )
    answered = {key: score for key, score in before.samples.items() if score is not None}
    pairs = [
        (old, new)
        for key, old in answered.items()
        if after is not None and (new := after.samples.get(key)) is not None
    ]
    if not pairs:
        nothing = TaskVerdict(
            baseline=before.score, candidate=None, samples=0, drop=None, coefficient=0.0
        )
        return nothing, [f"the candidate has no answer in {name}"]
    old, new = (100 * fmean(scores) for scores in zip(*pairs, strict=True))
    drop = 1 - new / old if old else 0.0
    coefficient = gate.accuracy.coefficient(drop)
    reasons = []
    if not coefficient:
        reasons.append(f"{name} fell by {drop:.1%}, from {old:.2f} to {new:.2f}")
    unanswered = len(answered) - len(pairs)
    if unanswered > len(answered) * (gate.limits.completion_drop + TOLERANCE):
        reasons.append(
            f"the candidate has no answer to {unanswered} of the baseline's "
            f"{len(answered)} samples in {name}"
        )
    elif after is not None and len(pairs) < max(len(before.samples), len(after.samples)):
        warnings.append(f"{name} is judged on the {len(pairs)} samples that both runs answered")
    if not old:
        warnings.append(f"the baseline scores 0 in {name}, so that task can show no drop")
    verdict = TaskVerdict(
        baseline=old, candidate=new, samples=len(pairs), drop=drop, coefficient=coefficient
    )
    return verdict, reasons


def _perplexity_change(
    before: Perplexity | None, after: Perplexity | None, warnings: list[str]
) -> PerplexityChange | None:
    if before is None and after is None:
        return None
    if before is None or after is None or before.value is None or after.value is None:
        warnings.append("perplexity is not compared: it was not measured for both runs")
        return None
    if (before.text_hash, before.tokens) != (after.text_hash, after.tokens):
        warnings.append("perplexity is not compared: the text, --length or the tokenizer differs")
        return None
    agreement = None
    if before.top_tokens and len(before.top_tokens) == len(after.top_tokens):
        agreement = fmean(a == b for a, b in zip(before.top_tokens, after.top_tokens, strict=True))
    return PerplexityChange(
        baseline=before.value,
        candidate=after.value,
        change=after.value / before.value - 1,
        top1_agreement=agreement,
    )


def judge_accuracy(
    baseline: AccuracyResult, candidate: AccuracyResult, gate: Gate, warnings: list[str]
) -> AccuracyVerdict:
    tasks: dict[str, TaskVerdict] = {}
    reasons: list[str] = []
    for name in gate.accuracy.tasks:
        if (before := baseline.tasks.get(name)) and before.score is not None:
            tasks[name], found = _judge_task(
                name, before, candidate.tasks.get(name), gate, warnings
            )
            reasons += found
    perplexity = _perplexity_change(baseline.perplexity, candidate.perplexity, warnings)
    if not tasks and perplexity is None:
        raise UserError(
            "the accuracy results have no task of the gate and no perplexity to compare"
        )
    if unmeasured := ", ".join(name for name in gate.accuracy.tasks if name not in tasks):
        if gate.accuracy.required:
            reasons.append(f"the gate requires {unmeasured}, which the baseline lacks")
        elif tasks:
            warnings.append(f"the baseline lacks {unmeasured}: the coefficient covers the rest")
    most = gate.accuracy.perplexity_rise
    if perplexity is None and not math.isinf(most) and not isinstance(gate, ServiceGate):
        reasons.append("the gate limits perplexity, which was not compared")
    elif perplexity is not None and perplexity.change > most + TOLERANCE:
        reasons.append(f"perplexity rose by {perplexity.change:.2%}, more than {most * 100:g}%")
    return AccuracyVerdict(
        verdict="fail" if reasons else "pass",
        reasons=[f"accuracy: {reason}" for reason in reasons],
        coefficient=fmean(task.coefficient for task in tasks.values()) if tasks else None,
        tasks=tasks,
        perplexity=perplexity,
    )
