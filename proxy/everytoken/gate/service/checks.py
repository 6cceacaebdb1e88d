"""One limit held against one figure, and what it takes for that to fail a candidate."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

Family = Literal["completion", "tail", "speed", "behaviour"]
Status = Literal["pass", "fail", "unknown", "noise"]

# Each family's part of the false alarms. A P99 needs the most, as so few requests stand behind it.
_SHARES: dict[Family, float] = {"completion": 0.2, "tail": 0.4, "speed": 0.2, "behaviour": 0.2}
_NEAR_MISS = 4  # times its allowance: up to this chance, a breach is too clear to pass


@dataclass
class Check:
    family: Family
    figure: str
    breach: str | None = None  # in words, if the figure as measured is past its limit
    key: str = ""  # that limit's, in a gate file
    chance: float = 1.0  # how often equal services would look this bad
    # The same on bolder assumptions, such as that turns are independent. It can withhold a pass.
    alarm: float = 1.0
    status: Status = "pass"


def decide(splits: Mapping[str, Iterable[Check]], false_alarms: float) -> None:
    """Set each status, such that equal services fail any check at most this often.

    Each way of splitting the requests has an equal part of a family's allowance, so that a thousand
    tenants do not blunt the checks of the whole run.
    """
    listed = [list(checks) for checks in splits.values()]
    counts = [Counter(check.family for check in checks) for checks in listed]
    sharers = Counter(family for own in counts for family in own)
    for checks, own in zip(listed, counts, strict=True):
        for check in checks:
            if check.breach is None:
                continue
            family = check.family
            allowance = false_alarms * _SHARES[family] / sharers[family] / own[family]
            if check.chance <= allowance:
                check.status = "fail"
            elif min(check.chance / _NEAR_MISS, check.alarm) <= allowance:
                check.status = "unknown"
            else:
                check.status = "noise"
