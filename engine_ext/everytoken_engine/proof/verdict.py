"""Whether served logits are stock's.

How far two sound runs lie apart depends on the weights: on their depth, their format, and how
often rounding sends a token to another expert. So stock runs twice, the second time with its
embeddings nudged by a rounding error, and the limits are multiples of how far that moves it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

_BUCKETS = 512  # a distance between two sketches is then within about 3% of the true one
_TIMES_TYPICAL, _TIMES_WORST = 3, 4
_HIGH = 0.98
_LEAST_ROWS = 4  # for a median


class Allowance(NamedTuple):
    """What passes however steady stock is, and what fails however unsteady."""

    typical: float  # for the median of one kind of step
    worst: float  # for any row
    ceiling: float = 0.7  # on any limit. Logits that have nothing in common lie 1.4 apart

    def limit(self, by_noise: float, *, least: float) -> float:
        return min(max(by_noise, least), self.ceiling)


EXACT = Allowance(typical=0.02, worst=0.05)
EIGHT_BITS = Allowance(typical=0.2, worst=0.5)  # for the settings that give up precision


class Verdict(NamedTuple):
    passed: bool
    words: str


class Sketcher:
    """Folds each row of logits into a few numbers, in which every token counts alike."""

    def __init__(self) -> None:
        self._signs: torch.Tensor | None = None

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        if self._signs is None:
            draws = torch.rand(logits.shape[1], generator=torch.Generator().manual_seed(0))
            self._signs = torch.where(draws < 0.5, -1.0, 1.0).to(logits.device)
        sketches = []
        for rows in logits.split(32):  # a copy of all in fp32 could be a gigabyte
            values = rows.float()
            values = (
                values - values.mean(1, keepdim=True)
            ) * self._signs  # a shift changes nothing
            values = torch.nn.functional.pad(values, (0, -values.shape[1] % _BUCKETS))
            sketches.append(values.unflatten(1, (-1, _BUCKETS)).sum(1))
        return torch.cat(sketches)


def judge(
    *,
    served: torch.Tensor,  # each has a sketch for each row
    stock: torch.Tensor,
    nudged: torch.Tensor,
    kinds: Sequence[str],  # of each row's step
    allowance: Allowance,
) -> Verdict:
    noise = _distances(nudged, stock)
    if not noise.isfinite().all():
        return Verdict(False, "stock's own logits are not finite, or are all alike")
    errors, typical_noise = _distances(served, stock), float(noise.median())
    worst_limit = allowance.limit(_TIMES_WORST * float(noise.max()), least=allowance.worst)
    # Some rows go to another expert, and in a small step most may happen to.
    high_noise = float(noise.quantile(_HIGH))
    rows_by_kind: dict[str, list[int]] = {}
    for row, kind in enumerate(kinds):
        rows_by_kind.setdefault(kind, []).append(row)
    for kind, rows in rows_by_kind.items():
        own = errors[rows]
        if not own.isfinite().all():
            return Verdict(False, f"in {kind}, its logits are not finite")
        checks = [(float(own.max()), worst_limit)]
        if len(rows) >= _LEAST_ROWS:
            usual = _TIMES_TYPICAL * max(typical_noise, float(noise[rows].median()))
            limit = allowance.limit(max(usual, high_noise), least=allowance.typical)
            checks.append((float(own.median()), limit))
        for error, limit in checks:
            if error > limit:
                words = f"its logits are {error:.1%} from stock's, and the limit is {limit:.1%}"
                if limit == allowance.ceiling:
                    words += f", though rounding moves stock's own by up to {noise.max():.1%}"
                return Verdict(False, f"in {kind}, {words}")
    return Verdict(
        True,
        f"{len(kinds):,} rows of logits are typically {errors.median():.1%} from stock's and at "
        f"most {errors.max():.1%}, where rounding moves stock's own by {typical_noise:.1%} and "
        f"{noise.max():.1%}",
    )


def _distances(rows: torch.Tensor, stock: torch.Tensor) -> torch.Tensor:
    rows, stock = rows.cpu().double(), stock.cpu().double()
    distances: torch.Tensor = (rows - stock).norm(dim=1) / stock.norm(dim=1)
    return distances
