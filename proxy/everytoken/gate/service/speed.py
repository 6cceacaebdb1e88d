"""The checks of latency and throughput."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from everytoken import units
from everytoken.gate.gate import TOLERANCE, ServiceLimits
from everytoken.gate.noise import (
    FEWEST,
    FEWEST_BLOCKS,
    Blocks,
    Mask,
    chance_of_at_least,
)
from everytoken.gate.part import Part
from everytoken.gate.service.checks import Check, Family
from everytoken.gate.sides import LATENCIES, Latency, Rows, Sides, paired
from everytoken.meter.formulas import meets_slo, most_tokens
from everytoken.store.run import Run
from everytoken.store.stats import ENOUGH_FOR_P99

_FEW = 3  # requests: fewer than this can be anything
_FAR, _VERY_FAR = 2, 10  # times the limit of a P99, over the baseline's slowest request
_GROSS_PAIRS, _NEARLY_ALL, _GROSS_TIMES, _CLEAR_TIMES = 20, 0.9, 2.5, 1.35
_APART_TIMES = 4  # a median of other traffic, over its limit
_TELLING, _BOLDER = 0.0125, 25  # a chance, and how much smaller it is taken to be for an alarm
_BOUNDS = ("max_tokens", "max_model_len", "engine_tokens")
_WELL_OVER, _MUCH_SLOWER = 1.1, 1.5  # a median, to its limit and to the baseline's
_SLOWED = 4 / 3  # a pair's ratio, over that allowed to a P99
_STEADY = 0.01  # the share of pairs that got so much faster, in a service with little noise


def _ratio(name: Latency, percent: int, limits: ServiceLimits) -> float:
    return float(getattr(limits, f"{name}_p{percent}_ratio"))


def _negligible_s(name: Latency, limits: ServiceLimits) -> float:
    if name == "gap":
        return max(limits.negligible_gap_s, limits.negligible_s)
    return limits.negligible_tpot_s if name == "tpot" else limits.negligible_s


def _relative_s(before_s: float, ratio: float, negligible_s: float) -> float:
    return max(ratio * before_s, before_s + negligible_s) if ratio >= 1 else ratio * before_s


def p99_limit_s(sides: Sides, name: Latency, limits: ServiceLimits) -> float | None:
    before_s, limit_s = sides.percentiles(name, 99)[0], getattr(limits, f"{name}_p99_s")
    if before_s:
        relative_s = _relative_s(before_s, _ratio(name, 99, limits), _negligible_s(name, limits))
        limit_s = min(limit_s, relative_s)
    return limit_s if math.isfinite(limit_s) else None


def _knows_its_range(sides: Sides, name: Latency, *, sessions: int) -> bool:
    """Other traffic is slower for its own reasons, unless the baseline has seen all sorts."""
    return sides.is_paired or len(np.unique(sides.timed(name)[0]["unit"])) >= sessions


def _weigh_median(check: Check, sides: Sides, name: Latency, ratio: float) -> None:
    latencies = sides.latencies(name)
    assert latencies
    (before, after), pairs = sides.samples(name), paired(*sides.timed(name))
    times = float(np.median(after)) / max(float(np.median(before)), 1e-9) / ratio
    check.chance = latencies.chance_of_rise(50)
    if times > (_WELL_OVER if sides.is_paired else _MUCH_SLOWER) and check.chance < _TELLING:
        check.alarm = check.chance / _BOLDER
    if len(pairs[0]) >= FEWEST:
        each = pairs[1][f"{name}_s"] / np.maximum(pairs[0][f"{name}_s"], 1e-9) / ratio
        typical = np.median(each) if np.mean(each > 1) >= _NEARLY_ALL else 0
        if typical >= _CLEAR_TIMES:
            check.alarm = 0.0
        is_spread = latencies.blocks.count >= FEWEST_BLOCKS  # and not one session's slow spell
        if typical >= _GROSS_TIMES and len(each) >= _GROSS_PAIRS and is_spread:
            check.chance = 0.0
    elif times > _APART_TIMES and np.percentile(after, 10) > np.percentile(before, 90):
        check.alarm = 0.0 if _knows_its_range(sides, name, sessions=FEWEST) else check.alarm
    if not latencies.rose_past(50, ratio):  # the percentile alone jumped
        check.chance = check.alarm = 1.0


def _weigh_tail(check: Check, sides: Sides, name: Latency, ratio: float) -> None:
    latencies = sides.latencies(name)
    assert latencies
    before, after = sides.samples(name)
    old_s, new_s = float(np.percentile(before, 99)), float(np.percentile(after, 99))
    check.chance = min(latencies.chance_of_rise(99), latencies.chance_of_more_over(ratio * old_s))
    beyond = after > ratio * before.max()
    times = new_s / max(ratio * before.max(), 1e-9)
    # Another day has its own long prompts, and each holds up all that are near it.
    is_one_event = not sides.is_paired and latencies.blocks.holding(beyond) < _FEW
    is_telling = not is_one_event and _knows_its_range(sides, name, sessions=ENOUGH_FOR_P99)
    if beyond.sum() >= _FEW and times > (_FAR if is_telling else _VERY_FAR):
        check.alarm = 0.0
    elif beyond.sum() >= _FEW and sides.is_paired and check.chance < _TELLING:
        check.alarm = check.chance / _BOLDER


def _weigh(check: Check, sides: Sides, name: Latency, percent: int, ratio: float) -> None:
    """Find how far a breach of a ratio stands out from noise."""
    if ratio < 1:  # the gate asks for a gain, which no doubt can stand in for
        check.chance = 0.0
    elif not sides.detailed:  # a summary does not show its noise
        old_s, new_s = (value or 0.0 for value in sides.percentiles(name, percent))
        if min(map(len, sides.completed_rows)) >= FEWEST:
            check.alarm = 0.0
            check.chance = float(percent != 50 or new_s <= max(ratio, _MUCH_SLOWER) * old_s)
    elif sides.latencies(name):
        (_weigh_median if percent == 50 else _weigh_tail)(check, sides, name, ratio)
    else:
        before, after = sides.samples(name)
        if min(len(before), len(after)) >= _FEW and after.min() > _FAR * ratio * before.max():
            check.alarm = float(not _knows_its_range(sides, name, sessions=_FEW))


def latency_checks(sides: Sides, limits: ServiceLimits) -> Iterator[Check]:
    """Those of the ratios to the baseline."""
    for name, label in LATENCIES.items():
        for percent in (50, 99):
            old_s, new_s = sides.percentiles(name, percent)
            ratio = _ratio(name, percent, limits)
            if old_s is None or new_s is None or math.isinf(ratio):
                continue
            family: Family = "speed" if percent == 50 else "tail"
            check = Check(family, f"{name}_p{percent}_s", key=f"limits.{name}_p{percent}_ratio")
            limit_s = _relative_s(old_s, ratio, _negligible_s(name, limits))
            if new_s > limit_s * (1 + TOLERANCE):
                shown, limit = units.apart(new_s, limit_s)
                check.breach = (
                    f"{label} P{percent} is {shown}, over the limit of {limit} "
                    f"(the baseline's is {units.seconds(old_s)})"
                )
                _weigh(check, sides, name, percent, ratio)
            yield check


def _slowed(old: Rows, new: Rows, name: Latency, limits: ServiceLimits) -> Mask:
    old_s, new_s = old[f"{name}_s"], new[f"{name}_s"]
    if name == "duration":  # another sample of an answer may be longer
        old_s = old_s * np.maximum(new["output_tokens"] / np.maximum(old["output_tokens"], 1), 1)
    is_felt = new_s > old_s + _negligible_s(name, limits)
    slowed: Mask = is_felt & (new_s > _SLOWED * max(_ratio(name, 99, limits), 1.5) * old_s)
    return slowed


def slowed_checks(sides: Sides, limits: ServiceLimits) -> Iterator[Check]:
    """Short requests can take many times as long without moving a percentile that long ones set."""
    for name, label in LATENCIES.items():
        old, new = paired(*sides.timed(name))
        if len(old) < FEWEST or math.isinf(ratio := _ratio(name, 99, limits)):
            continue
        slowed, sped = _slowed(old, new, name, limits), _slowed(new, old, name, limits)
        check = Check("tail", f"{name}_slowed", key="limits.slowed_share")
        if slowed.mean() - sped.mean() > limits.slowed_share + TOLERANCE:
            check.breach = (
                f"{label} is over {_SLOWED * max(ratio, 1.5):.3g} times the baseline's for "
                f"{slowed.sum():,} of {len(old):,} requests, past the limit of "
                f"{limits.slowed_share * 100:g}% ({sped.sum():,} got as much faster)"
            )
            blocks = Blocks(old["unit"], new["unit"])
            check.chance = blocks.shift(sped.astype(float), slowed.astype(float))[1]
            if not sped.any():
                spells = min(blocks.holding(slowed) * _FEW, int(slowed.sum()))
                check.alarm = chance_of_at_least(spells, len(old), _STEADY)
        yield check


def fixed_checks(sides: Sides, limits: ServiceLimits) -> Iterator[Check]:
    """A limit in seconds is a promise, and holds for the figure as it was measured."""
    for name, label in LATENCIES.items():
        new_s, limit_s = sides.percentiles(name, 99)[1], getattr(limits, f"{name}_p99_s")
        if new_s is not None and new_s > limit_s * (1 + TOLERANCE):
            shown, limit = units.apart(new_s, limit_s)
            breach = f"{label} P99 is {shown}, over the limit of {limit}"
            yield Check("tail", f"{name}_p99_s", breach, f"limits.{name}_p99_s", chance=0.0)


def unheld_limits(sides: Sides, limits: ServiceLimits) -> list[str]:
    """The keys of the limits in seconds that nothing in the candidate can be held to."""
    return [
        f"{name}_p99_s"
        for name in LATENCIES
        if math.isfinite(getattr(limits, f"{name}_p99_s"))
        and sides.percentiles(name, 99)[1] is None
    ]


def _meets_slo(row: dict[str, Any], limits: ServiceLimits) -> bool | None:
    if limits.slo_gap_s and (row["gap_s"] or 0) > limits.slo_gap_s:
        return False
    tpots_s = [row["tpot_s"], *(row["more_tpots_s"] or ())]
    tokens = -(-row["output_tokens"] // len(tpots_s))
    if row["outcome"] == "cancelled":
        tokens = most_tokens(**{name: row[name] for name in _BOUNDS})
    return meets_slo(
        row["outcome"],
        row["duration_s"],
        row["ttft_s"],
        tpots_s,
        streamed=row["stream"],
        ttft_limit_s=limits.slo_ttft_s,
        tpot_limit_s=limits.slo_tpot_s,
        status=row["status"],
        upload_s=row["upload_s"] or 0,
        held_back_s=row["held_back_s"] or 0,
        tokens=tokens,
    )


def share_within_slo(run: Run, limits: ServiceLimits) -> float | None:
    """As `report` counts goodput, and with a limit on gaps. None if no request can be judged."""
    rows = run.rows.select(
        *("outcome", "status", "stream", "output_tokens", "upload_s", "held_back_s"),
        *("duration_s", "ttft_s", "tpot_s", "more_tpots_s", "gap_s"),
        *_BOUNDS,
    )
    counts = Counter(_meets_slo(row, limits) for row in rows.iter_rows(named=True))
    return counts[True] / judged if (judged := counts[True] + counts[False]) else None


def slo_check(old: float | None, new: float, least: float) -> Check:
    """This too is a promise."""
    check = Check("tail", "within_slo", key="limits.slo_share", chance=0.0)
    if new < least - TOLERANCE:
        was = "" if old is None else f" (the baseline has {units.share(old)})"
        check.breach = (
            f"{units.share(new)} of requests are within the SLO, under the limit of "
            f"{least * 100:g}%{was}"
        )
    return check


def throughput_checks(part: Part, limits: ServiceLimits) -> Iterator[Check]:
    old, new = part.before.tokens_per_s, part.after.tokens_per_s
    if not old or not new or not part.is_speed_bound:
        return
    check = Check("speed", "tokens_per_s", key="limits.throughput_drop")
    added_s = (old / new - 1) * (part.before.duration_s.mean or math.inf)
    if 1 - new / old > limits.throughput_drop + TOLERANCE and added_s > limits.negligible_s:
        check.breach = (
            f"throughput fell by {1 - new / old:.1%}, past the limit of "
            f"{limits.throughput_drop * 100:g}% (from {units.number(old)} to "
            f"{units.number(new)} tokens/s)"
        )
        check.chance = part.throughput.chance_of(new / old) if part.throughput else 1.0
        check.alarm = float(part.detailed or part.after.completed < FEWEST)
    yield check
