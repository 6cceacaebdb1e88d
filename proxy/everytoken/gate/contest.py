"""The gate `contest`: the SLA of each tier, and the score."""

import math
from dataclasses import replace

import numpy as np
import polars as pl

from everytoken.errors import UserError
from everytoken.gate import workload
from everytoken.gate.changes import Change
from everytoken.gate.gate import TOLERANCE, ContestGate, Tier, service_gate
from everytoken.gate.likeness import Pairing
from everytoken.gate.matching import Runs
from everytoken.gate.part import Part
from everytoken.gate.service.completion import by_rates
from everytoken.gate.service.judge import Service
from everytoken.gate.verdict import Counts, Judgement, PooledTpot, Score, TierVerdict, Verdict
from everytoken.meter.formulas import UNKNOWN
from everytoken.report.figures import Figures, by_tier, few_for_p99
from everytoken.store.run import TIER_RANGES
from everytoken.store.stats import Floats
from everytoken.units import apart, seconds, share

_DRAWS = 20_000
_CUT_SHORT, _FEW = 0.5, 20  # of the baseline's requests in a tier; and in number
_OUTAGE = 0.01  # the chance under which failures outside the tiers are more than strays


def _verdict(reasons: list[str]) -> Verdict:
    return "fail" if reasons else "pass"


def _check_p99(
    name: str, p99: Change, *, ratio: float, most_s: float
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
    shown, limit = apart(p99.candidate, limit_s)
    reason = f"{name} P99 is {shown}, over the limit of {limit}"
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


def _judge_tier(part: Part, tier: Tier, gate: ContestGate, *, same_prompts: bool) -> TierVerdict:
    before, after, changes = part.before, part.after, part.changes()
    if unusable := _unusable(before, after):
        limit_s, reasons, broken = None, [unusable], ["completion"]
    else:
        limit_s, reasons = _check_p99(
            "TTFT",
            changes["ttft_p99_s"],
            ratio=tier.ttft_p99_ratio or gate.limits.ttft_p99_ratio,
            most_s=tier.ttft_p99_s or gate.limits.ttft_p99_s,
        )
        broken = ["ttft_p99_s"] * len(reasons)
        is_thin = after.requests < _CUT_SHORT * before.requests
        if 1 - after.completion / before.completion > gate.limits.completion_drop + TOLERANCE:
            broken.append("completion")
            reasons.append(
                f"completion fell from {share(before.completion)} to {share(after.completion)}, "
                f"by more than {gate.limits.completion_drop * 100:g}%"
            )
        elif is_thin and (same_prompts or after.requests < _FEW):
            broken.append("completion")
            reasons.append(
                f"the candidate has {after.requests:,} request(s) against the baseline's "
                f"{before.requests:,}, as if its run was cut short"
            )
    return TierVerdict(
        verdict=_verdict(reasons),
        reasons=reasons,
        broken=broken,
        score=0.0 if reasons else gate.score.of(tier.weight, changes["tokens_per_s"].change or 0),
        weight=tier.weight,
        baseline=Counts(before.requests, before.completed),
        candidate=Counts(after.requests, after.completed),
        ttft_p99_limit_s=limit_s,
        changes=changes,
    )


def _judge_tpot(judged: Part, gate: ContestGate, warnings: list[str]) -> tuple[PooledTpot, str]:
    if not judged.detailed:
        warnings.append(
            "a bench result without --save-detailed gives no intervals, "
            "and the worst tier's TPOT P99 stands in for the pooled one"
        )
        # Like against like: if one side cannot be pooled, neither is.
        baseline, candidate = (
            replace(run, rows=run.rows.with_columns(is_summary=pl.col("result").is_not_null()))
            for run in judged.runs
        )
        judged = Part(baseline, candidate)
    before, after, p99 = judged.before, judged.after, judged.latency_change("tpot", 99)
    # Without a completed request every tier has failed already, and one token has no TPOT.
    one_token = all(side.output_tokens <= side.completed for side in (before, after))
    if one_token or not before.completed or not after.completed:
        return PooledTpot(verdict=None, limit_s=None, p99_s=p99), ""
    limit_s, reasons = _check_p99(
        "TPOT", p99, ratio=gate.limits.tpot_p99_ratio, most_s=gate.limits.tpot_p99_s
    )
    reason = f"over all tiers, {reasons[0]}" if reasons else ""
    return PooledTpot(verdict=_verdict(reasons), limit_s=limit_s, p99_s=p99), reason


def _outside(whole: Part, judged: Part, gate: ContestGate, warnings: list[str]) -> list[str]:
    """Warn of requests that no tier scores. Returns the reasons, if they hide an outage."""
    if not (outside := whole.after.requests - judged.after.requests):
        return []
    warnings.append(
        f"{outside:,} of the candidate's requests are in no tier of the gate `{gate.name}`, "
        "and only their completion is judged; `--gate service` judges every request"
    )
    untiered = (run.within() for run in whole.runs)
    before, after = (len(run.rows) - len(run.completed) for run in untiered)
    reasons = [f"{after:,} requests of no known tier failed"] if after > before else []
    edges = [0, *(edge for pair in gate.ranges for edge in pair), math.inf]
    for name, (start, end) in TIER_RANGES.items():
        gaps = zip(edges[::2], edges[1::2], strict=True)
        part = whole.within(*((max(low, start), min(high, end)) for low, high in gaps))
        check = by_rates(*part.rows, most_drop=gate.limits.completion_drop)
        if check.breach and check.chance < _OUTAGE:
            reasons.append(f"{name}, outside the gate's tiers: {check.breach}")
    return reasons


def _score_draws(tier: TierVerdict, gate: ContestGate, seed: int) -> Floats | None:
    """Scores that the tier could as well have had."""
    throughput = tier.changes["tokens_per_s"]
    if throughput.interval is None:
        return None
    low, high = np.log1p(throughput.interval)
    logs = np.random.default_rng(seed).normal((low + high) / 2, (high - low) / 2 / 1.96, _DRAWS)
    scores: Floats = np.vectorize(gate.score.of)(tier.weight, np.expm1(logs))
    return scores


def _with_tiers(gate: ContestGate, runs: Runs) -> ContestGate:
    """A gate that names no tier takes those of the baseline."""
    if gate.tiers:
        return gate
    if not (names := [name for name in by_tier(runs.baseline) if name != UNKNOWN]):
        raise UserError(f"{runs.baseline.name}: no request has a prompt length, so none has a tier")
    return gate.only(names)


class _Contest:
    """The gate must have its tiers."""

    def __init__(self, runs: Runs, gate: ContestGate) -> None:
        self._gate = gate
        self.warnings: list[str] = []
        self.tiers: dict[str, TierVerdict] = {}
        whole = Part(*runs.both)
        samples, offered, same_prompts = {}, [], runs.is_same_traffic
        for name, tier in gate.tiers.items():
            part = whole.within(tier.prompt_tokens)
            self.tiers[name] = _judge_tier(part, tier, gate, same_prompts=same_prompts)
            samples[name] = min(part.before.timed, part.after.timed)
            if differences := workload.tier_differences(part.runs, (part.before, part.after)):
                self.warnings.append(f"the workloads differ in {name}: {'; '.join(differences)}")
            elif samples[name] and not part.is_speed_bound and not whole.is_speed_bound:
                offered.append(name)
        self.warnings += few_for_p99(samples)
        if offered:
            self.warnings.append(
                f"requests came at their own pace in {', '.join(offered)}, so throughput and the "
                "score show the offered load more than the speed"
            )
        self.reasons = [f"{name}: {why}" for name, one in self.tiers.items() for why in one.reasons]
        judged = whole.within(*gate.ranges)
        self.tpot, too_slow = _judge_tpot(judged, gate, self.warnings)
        if too_slow:
            self._fail_every_tier(too_slow)
        self.reasons += _outside(whole, judged, gate, self.warnings)
        self.speed_score = sum(tier.score or 0.0 for tier in self.tiers.values())
        self.parity_score = sum(gate.score.of(tier.weight, 0) for tier in gate.tiers.values())

    def _fail_every_tier(self, reason: str) -> None:
        limit_s = self.tpot.limit_s or math.inf
        risen = [
            n for n, t in self.tiers.items() if (t.changes["tpot_p99_s"].candidate or 0) > limit_s
        ]
        if risen:
            reason += f"; it is over in {', '.join(risen)}"
        self.reasons.append(reason)
        for name, tier in self.tiers.items():
            tier.verdict, tier.score = "fail", 0.0
            tier.reasons.append(reason)
            tier.broken += ["tpot_p99_s"] * (name in risen)

    def score_interval(self) -> tuple[float, float] | None:
        passed = (tier for tier in self.tiers.values() if tier.verdict == "pass")
        scores = [_score_draws(tier, self._gate, seed) for seed, tier in enumerate(passed)]
        drawn = [draws for draws in scores if draws is not None]
        if not drawn or len(drawn) < len(scores):
            return None
        low, high = np.percentile(np.sum(drawn, axis=0), [2.5, 97.5])
        return float(low), float(high)


def judge_contest(runs: Runs, gate: ContestGate, pairing: Pairing) -> Judgement:
    contest = _Contest(runs, _with_tiers(gate, runs))
    judgement = Service(runs, service_gate(), pairing).overview()
    judgement.advice, judgement.failures = judgement.failures, contest.reasons
    judgement.warnings, judgement.tiers, judgement.tpot = (
        contest.warnings,
        contest.tiers,
        contest.tpot,
    )
    judgement.score = Score(
        speed=contest.speed_score, parity=contest.parity_score, interval=contest.score_interval()
    )
    return judgement
