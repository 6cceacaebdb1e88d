"""Whether the candidate completes what the baseline did."""

import numpy as np

from everytoken import units
from everytoken.gate.gate import TOLERANCE
from everytoken.gate.noise import (
    FEWEST,
    Mask,
    chance_of_at_least,
    chance_of_counts,
    chance_of_signs,
)
from everytoken.gate.service.checks import Check
from everytoken.gate.sides import Rows, Sides
from everytoken.store.stats import Ints

_FEW = 3  # requests: fewer than this can be anything
_KEY = "limits.completion_drop"


def _sessions_hit(rows: Rows) -> tuple[int, int]:
    return len(np.unique(rows["unit"][~rows["ok"]])), len(np.unique(rows["unit"]))


def by_rates(before: Rows, after: Rows, *, most_drop: float) -> Check:
    """For other traffic, of which only the rates can be compared."""
    check = Check("completion", "completion", key=_KEY)
    expected = float(before["ok"].mean()) if len(before) else 1.0
    if not len(after) or after["ok"].mean() >= expected * (1 - most_drop - TOLERANCE):
        return check
    failures, failed = int(np.sum(~before["ok"])), int(np.sum(~after["ok"]))
    check.breach = (
        f"{failed:,} of {len(after):,} requests did not complete (completion fell from "
        f"{units.share(expected)} to {units.share(float(after['ok'].mean()))}, and may fall by "
        f"{most_drop * 100:g}%)"
    )
    # Where the baseline has no such requests, it is taken to have served as many.
    hit, reference = _sessions_hit(after), len(before) or len(after)
    check.chance = chance_of_counts(_sessions_hit(before) if len(before) else (0, hit[1]), hit)
    check.alarm = chance_of_counts((failures, reference), (failed, len(after)))
    if not failures and (failed >= _FEW or failed == len(after)):
        check.alarm = 0.0
    if not failures and failed == len(after) and min(failed, reference) >= _FEW:
        check.chance = 0.0
    return check


def _mended(before: Rows, after: Rows, causes: Ints) -> Mask:
    """Only a failure that strikes both runs at random is noise. A refusal is not random."""
    is_refusal = (before["status"] >= 400) & (before["status"] < 500)
    mended: Mask = after["ok"] & ~is_refusal & np.isin(before["cause"], causes)
    return mended


def _by_pairs(sides: Sides, whole: Sides, *, most_drop: float) -> Check:
    """A request that broke is never made up for by one that was mended."""
    check, (before, after) = Check("completion", "completion", key=_KEY), sides.pairs
    broke, sound = before["ok"] & ~after["ok"], int(before["ok"].sum())
    if (count := int(broke.sum())) <= (most_drop + TOLERANCE) * sound:
        return check
    rates = (units.share(float(rows["ok"].mean())) for rows in (before, after))
    verb = "fell" if after["ok"].sum() < before["ok"].sum() else "went"
    check.breach = (
        f"{count:,} of {sound:,} requests did not complete that the baseline had completed "
        f"(completion {verb} from {' to '.join(rates)}, and {most_drop * 100:g}% may break)"
    )
    mended, strays = (_mended(*one.pairs, after["cause"][broke]) for one in (sides, whole))
    check.chance = chance_of_signs(broke, mended, before["unit"])
    check.alarm = chance_of_at_least(count, sound, most_drop)
    if not mended.any() and (count >= _FEW or count == sound):
        rate = min((strays.sum() + 1) / len(strays), most_drop) if strays.any() else 0.0
        check.alarm = chance_of_at_least(count, sound, rate)
    if not mended.any() and (count == sound >= _FEW or (count >= FEWEST and count >= sound / 2)):
        check.chance = 0.0
    return check


def completion_check(sides: Sides, whole: Sides, *, most_drop: float) -> Check:
    check = by_rates(*sides.rows, most_drop=most_drop)
    if not sides.is_paired:
        return check
    pairs = _by_pairs(sides, whole, most_drop=most_drop)
    return pairs if pairs.breach or len(sides.pairs[1]) == len(sides.rows[1]) else check
