"""One limit held against one figure, and what it takes for that to fail a candidate."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Family = Literal["completion", "tail", "speed", "behaviour"]
Status = Literal["pass", "fail", "unknown", "noise"]

# Each family's part of the false alarms, which its checks share equally. A P99 needs the most,
# because so few requests stand behind it.
_SHARES: dict[Family, float] = {"completion": 0.2, "tail": 0.4, "speed": 0.2, "behaviour": 0.2}
_WORTH_A_WORD = 0.025


@dataclass
class Check:
    family: Family
    figure: str
    breach: str | None = None  # in words, if the figure as measured is past its limit
    chance: float = 1.0  # how often equal services would look this bad
    is_alarming: bool = False  # too bad to pass, even if it could be noise
    status: Status = "pass"

    @property
    def is_worth_a_word(self) -> bool:
        """Of a breach that may be noise. Medians and shares stray past their limits all day."""
        return self.family in ("completion", "tail") or self.chance < _WORTH_A_WORD


def decide(checks: Iterable[Check], false_alarms: float) -> None:
    """Set each status, such that equal services fail any check at most this often."""
    checks = list(checks)
    counts = Counter(check.family for check in checks)
    for check in checks:
        if check.breach is None:
            continue
        if check.chance <= false_alarms * _SHARES[check.family] / counts[check.family]:
            check.status = "fail"
        else:
            check.status = "unknown" if check.is_alarming else "noise"
