"""A sweep's outcome. As JSON, `Ranking` is what `sweep --json` prints."""

from typing import Literal

import msgspec

from everytoken.drive.sweep.configuration import Configuration
from everytoken.gate.gate import TOLERANCE, ContestGate, Gate
from everytoken.gate.verdict import Comparison, Verdict

# `dropped` failed in the shortest tier, `refused` breaks a rule, `error` could not be measured,
# and `unknown` gave too little evidence.
Status = Literal["baseline", "pass", "fail", "unknown", "dropped", "identical", "refused", "error"]


class Entry(msgspec.Struct, kw_only=True):
    name: str
    status: Status
    rank: int | None = None  # among the baseline and the variants that pass
    score: float | None = None
    is_gain: bool = (
        False  # whether the whole interval of its score, or speed, is above what drift could give
    )
    identical_to: str | None = None
    reasons: list[str] = []
    configuration: Configuration | None = None
    tokens_per_s: dict[str, float | None] = {}
    longest_gap_s: float | None = None  # the P99 over streams, in the worst tier
    comparison: Comparison | None = None


class Ranking(msgspec.Struct, kw_only=True):
    schema: int = 1
    verdict: Verdict  # pass: some variant does, or all are the baseline
    best: str  # the baseline, unless it breaks a limit or a variant's gain is more than noise
    model: str
    gate: str
    tiers: list[str]
    drift: float | None  # the change in the baseline's own throughput, when measured again
    variants: list[Entry]  # the ranked ones first
    warnings: list[str]


def judged(name: str, comparison: Comparison, status: Status) -> Entry:
    entry = Entry(name=name, status=status, reasons=comparison.reasons, comparison=comparison)
    for tier, verdict in comparison.tiers.items():
        entry.tokens_per_s[tier] = verdict.changes["tokens_per_s"].candidate
    gaps_s = (tier.changes["gap_p99_s"].candidate for tier in comparison.tiers.values())
    entry.longest_gap_s = max(filter(None, gaps_s), default=None)
    if status != "dropped":
        entry.score = comparison.score
    return entry


def _merit(entry: Entry) -> float:
    """The score, or under `service` the change in speed."""
    speed = entry.comparison.speed if entry.comparison else None
    change = speed.change if speed else None
    return round((change if entry.score is None else entry.score) or 0, 9)


def _is_gain(comparison: Comparison, gate: Gate, drift: float) -> bool:
    if isinstance(gate, ContestGate):
        edges = comparison.score_interval
        weights = (tier.weight or 0 for tier in comparison.tiers.values())
        by_chance = sum(gate.score.of(weight, drift) for weight in weights)
    else:
        edges, by_chance = comparison.speed.interval if comparison.speed else None, drift
    return edges is not None and edges[0] > by_chance + TOLERANCE


def rank(
    entries: list[Entry],
    *,
    model: str,
    gate: Gate,
    drift: float | None,
    warnings: list[str],
    is_baseline_out: bool = False,
) -> Ranking:
    """The first entry is the baseline's, so it wins a tie.

    `is_baseline_out` of the gate if it breaks a limit in seconds, or an SLO.
    """
    baseline, *variants = entries
    ranked = [entry for entry in entries if entry.status in ("baseline", "pass")]
    ranked.sort(key=_merit, reverse=True)
    for place, entry in enumerate(ranked, 1):
        entry.rank = place
        if entry.comparison:
            entry.is_gain = _is_gain(entry.comparison, gate, drift=abs(drift or 0))
    best = next((entry for entry in ranked if entry.is_gain), baseline)
    if is_baseline_out and not isinstance(gate, ContestGate):
        best = next((entry for entry in ranked if entry is not baseline), baseline)
    verdict: Verdict = "fail"
    if len(ranked) > 1 or all(entry.status == "identical" for entry in variants):
        verdict = "pass"
    elif any(entry.status == "unknown" for entry in variants):
        verdict = "unknown"
    return Ranking(
        verdict=verdict,
        best=best.name,
        model=model,
        gate=gate.name,
        tiers=list(baseline.tokens_per_s),
        drift=drift,
        variants=ranked + [entry for entry in variants if entry.rank is None],
        warnings=warnings + _doubts(variants),
    )


def _doubts(entries: list[Entry]) -> list[str]:
    """The comparisons' warnings, each once, with its variants unless all have it."""
    compared = {e.name: e.comparison for e in entries if e.comparison and e.status != "dropped"}
    names: dict[str, list[str]] = {}
    for name, comparison in compared.items():
        for warning in comparison.warnings:
            names.setdefault(warning, []).append(name)
    return [
        warning if len(whose) == len(compared) else f"{', '.join(whose)}: {warning}"
        for warning, whose in names.items()
    ]
