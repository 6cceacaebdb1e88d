"""A sweep's outcome. As JSON, `Ranking` is what `sweep --json` prints."""

from typing import Literal

import msgspec

from everytoken.drive.sweep.configuration import Configuration
from everytoken.judge.compare import Comparison
from everytoken.judge.gate import TOLERANCE, Gate

# `dropped` failed in the shortest tier, `refused` breaks a rule, `error` could not be measured.
Status = Literal["baseline", "pass", "fail", "dropped", "identical", "refused", "error"]


class Entry(msgspec.Struct, kw_only=True):
    name: str
    status: Status
    rank: int | None = None  # among the baseline and the variants that pass
    score: float | None = None
    is_gain: bool = False  # whether the score's whole interval is above what drift could give
    identical_to: str | None = None
    reasons: list[str] = []
    configuration: Configuration | None = None
    tokens_per_s: dict[str, float | None] = {}
    comparison: Comparison | None = None


class Ranking(msgspec.Struct, kw_only=True):
    schema: int = 1
    verdict: Literal["pass", "fail"]  # pass: some variant does, or all are the baseline
    best: str  # the baseline, unless a variant's gain is more than noise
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
    if status != "dropped":
        entry.score = comparison.score
    return entry


def rank(
    entries: list[Entry], model: str, gate: Gate, drift: float | None, warnings: list[str]
) -> Ranking:
    """The first entry is the baseline's, so it wins a tie. `gate` has the tiers that were run."""
    by_chance = sum(gate.score.of(tier.weight, abs(drift or 0)) for tier in gate.tiers.values())
    baseline, *variants = entries
    ranked = [entry for entry in entries if entry.status in ("baseline", "pass")]
    ranked.sort(key=lambda entry: -round(entry.score or 0, 9))
    for place, entry in enumerate(ranked, 1):
        entry.rank = place
        if entry.comparison and entry.comparison.score_interval:
            entry.is_gain = entry.comparison.score_interval[0] > by_chance + TOLERANCE
    passed = len(ranked) > 1 or all(entry.status == "identical" for entry in variants)
    return Ranking(
        verdict="pass" if passed else "fail",
        best=next((entry for entry in ranked if entry.is_gain), baseline).name,
        model=model,
        gate=gate.name,
        tiers=list(gate.tiers),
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
