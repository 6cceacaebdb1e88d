"""The checks of completion, latency and throughput."""

import math
from collections.abc import Iterator

import numpy as np

from everytoken import units
from everytoken.gate.gate import TOLERANCE, ServiceLimits, Tier
from everytoken.gate.noise import FEWEST, chance_of_counts
from everytoken.gate.part import LATENCIES, Latency, Part
from everytoken.gate.service.checks import Check, Family
from everytoken.report.figures import Figures
from everytoken.store.stats import Floats

_FEW = 3  # requests: fewer than this can be anything
_FAR = 2  # times the limit of a P99, over the baseline's slowest request
_GROSS_PAIRS, _GROSS_SHARE, _GROSS_TIMES = 20, 0.9, 2.5
_TELLING = 0.05
_WELL_OVER, _MUCH_SLOWER = 1.1, 1.5  # a median, to its limit and to the baseline's


def completion_check(before: Figures, after: Figures, *, most_drop: float) -> Check:
    check = Check("completion", "completion")
    expected = before.completion if before.requests else 1.0
    if not after.requests or after.completion >= expected * (1 - most_drop - TOLERANCE):
        return check
    failed = after.requests - after.completed
    check.breach = (
        f"{failed:,} of {after.requests:,} requests did not complete "
        f"(completion fell from {units.share(expected)} to {units.share(after.completion)})"
    )
    # Where the baseline has no such requests, it is taken to have served as many.
    reference = before.requests or after.requests
    failures = before.requests - before.completed
    check.chance = chance_of_counts((failures, reference), (failed, after.requests))
    check.is_alarming = not failures and (failed >= _FEW or not after.completed)
    if not failures and not after.completed and min(failed, reference) >= _FEW:
        check.chance = 0.0
    return check


def _ratio(name: Latency, percent: int, limits: ServiceLimits, tier: Tier | None) -> float:
    own = tier.ttft_p99_ratio if tier and (name, percent) == ("ttft", 99) else None
    return own or float(getattr(limits, f"{name}_p{percent}_ratio"))


def _fixed_s(name: Latency, limits: ServiceLimits, tier: Tier | None) -> float:
    own = tier.ttft_p99_s if tier and name == "ttft" else None
    return own or float(getattr(limits, f"{name}_p99_s"))


def _relative_s(before_s: float, ratio: float, name: Latency, limits: ServiceLimits) -> float:
    negligible_s = limits.negligible_tpot_s if name == "tpot" else limits.negligible_s
    return max(ratio * before_s, before_s + negligible_s) if ratio >= 1 else ratio * before_s


def p99_limit_s(
    part: Part, name: Latency, limits: ServiceLimits, tier: Tier | None
) -> float | None:
    before_s, limit_s = part.percentiles(name, 99)[0], _fixed_s(name, limits, tier)
    if before_s:
        limit_s = min(limit_s, _relative_s(before_s, _ratio(name, 99, limits, tier), name, limits))
    return limit_s if math.isfinite(limit_s) else None


def _is_gross(paired_ratios: Floats, ratio: float) -> bool:
    """Nearly every request is slower than its partner, and the typical one several times so."""
    return bool(
        len(paired_ratios) >= _GROSS_PAIRS
        and np.mean(paired_ratios > ratio) >= _GROSS_SHARE
        and np.median(paired_ratios) >= _GROSS_TIMES * ratio
    )


def _weigh(check: Check, part: Part, name: Latency, percent: int, ratio: float) -> None:
    """Find how far a breach of a ratio stands out from noise."""
    before, after = part.samples(name)
    old_s, new_s = (value or 0.0 for value in part.percentiles(name, percent))
    if ratio < 1:  # the gate asks for a gain, which no doubt can stand in for
        check.chance = 0.0
    elif not part.detailed:  # a summary does not show its noise
        enough = min(part.before.completed, part.after.completed) >= FEWEST
        check.is_alarming = enough
        if enough and percent == 50 and new_s > max(ratio, _MUCH_SLOWER) * old_s:
            check.chance = 0.0
    elif (latencies := part.latencies(name)) is None:
        is_apart = after.min() > _FAR * ratio * before.max()
        check.is_alarming = percent == 99 and min(len(before), len(after)) >= _FEW and is_apart
    elif percent == 50:
        check.chance = latencies.chance_of_rise(50)
        check.is_alarming = new_s > _WELL_OVER * ratio * old_s and check.chance < _TELLING / 4
        if _is_gross(latencies.paired_ratios(), ratio):
            check.chance = 0.0
        if not latencies.rose_past(50, ratio):
            check.breach = None
    else:
        check.chance = min(
            latencies.chance_of_rise(99), latencies.chance_of_more_over(ratio * old_s)
        )
        beyond = new_s / (ratio * float(np.max(before)))
        is_several = np.sum(after > ratio * np.max(before)) >= _FEW
        is_far = is_several and (beyond > _FAR or (beyond > 1 and check.chance < _TELLING))
        check.is_alarming = bool(is_far) or check.chance < _TELLING / 2


def latency_checks(part: Part, limits: ServiceLimits, tier: Tier | None) -> Iterator[Check]:
    """Those of the ratios to the baseline."""
    for name, label in LATENCIES.items():
        for percent in (50, 99):
            old_s, new_s = part.percentiles(name, percent)
            ratio = _ratio(name, percent, limits, tier)
            if old_s is None or new_s is None or math.isinf(ratio):
                continue
            family: Family = "speed" if percent == 50 else "tail"
            check = Check(family, f"{name}_p{percent}_s")
            limit_s = _relative_s(old_s, ratio, name, limits)
            if new_s > limit_s * (1 + TOLERANCE):
                shown, limit = units.apart(new_s, limit_s)
                check.breach = (
                    f"{label} P{percent} is {shown}, over the limit of {limit} "
                    f"(the baseline's is {units.seconds(old_s)})"
                )
                _weigh(check, part, name, percent, ratio)
            yield check


def fixed_checks(part: Part, limits: ServiceLimits, tier: Tier | None) -> Iterator[Check]:
    """A limit in seconds is a promise, and holds for the figure as it was measured."""
    for name, label in LATENCIES.items():
        new_s, limit_s = part.percentiles(name, 99)[1], _fixed_s(name, limits, tier)
        if new_s is not None and new_s > limit_s * (1 + TOLERANCE):
            shown, limit = units.apart(new_s, limit_s)
            breach = f"{label} P99 is {shown}, over the limit of {limit}"
            yield Check("tail", f"{name}_p99_s", breach=breach, chance=0.0)


def throughput_checks(part: Part, limits: ServiceLimits) -> Iterator[Check]:
    old, new = part.before.tokens_per_s, part.after.tokens_per_s
    if not old or not new or not part.is_speed_bound:
        return
    check = Check("speed", "tokens_per_s")
    added_s = (old / new - 1) * (part.before.duration_s.mean or math.inf)
    if 1 - new / old > limits.throughput_drop + TOLERANCE and added_s > limits.negligible_s:
        check.breach = (
            f"throughput fell by {1 - new / old:.1%}, from {units.number(old)} to "
            f"{units.number(new)} tokens/s"
        )
        check.chance = part.throughput.chance_of(new / old) if part.throughput else 1.0
        check.is_alarming = not part.detailed and part.after.completed >= FEWEST
    yield check
