"""A gate: the limits, tiers and weights that a candidate is judged by, and its score."""

import math
import sys
from collections.abc import Iterable
from importlib import resources
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from everytoken.errors import UserError
from everytoken.files import read_text
from everytoken.judge.runs.run import TIER_RANGES, Tiers

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

CONTEST = "contest"
# A figure exactly at its limit passes, whatever floating point makes of it.
TOLERANCE = 1e-9

_Positive = Annotated[float, Meta(gt=0)]
_Share = Annotated[float, Meta(ge=0, le=1)]
TaskName = Literal["hotpotqa", "gov_report", "retrieval", "aggregation"]


class _Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A misspelt limit must not pass for an absent one."""


class Limits(_Table, frozen=True):
    ttft_p99_ratio: _Positive
    tpot_p99_ratio: _Positive
    completion_drop: _Share
    ttft_p99_s: _Positive = math.inf
    tpot_p99_s: _Positive = math.inf


class Tier(_Table, frozen=True):
    weight: Annotated[float, Meta(ge=0, le=1e9)]
    prompt_tokens: tuple[Annotated[float, Meta(ge=0)], _Positive]  # from, and up to but without
    ttft_p99_ratio: _Positive | None = None
    ttft_p99_s: _Positive | None = None


class Score(_Table, frozen=True):
    parity: _Share
    steepness: Annotated[float, Meta(gt=0, le=100)]

    def of(self, weight: float, gain: float) -> float:
        """A tier's score. `gain` is its throughput over the baseline's, less 1."""
        share = self.parity + (1 - self.parity) * (1 - math.exp(-self.steepness * gain))
        return weight * share


class Accuracy(_Table, frozen=True):
    required: bool
    tasks: Annotated[list[TaskName], Meta(min_length=1)]
    steps: Annotated[list[tuple[_Share, _Share]], Meta(min_length=1)]
    perplexity_rise: Annotated[float, Meta(ge=0)] = math.inf

    def coefficient(self, drop: float) -> float:
        return next((value for most, value in sorted(self.steps) if drop <= most + TOLERANCE), 0.0)


class Gate(_Table, frozen=True):
    name: str
    limits: Limits
    score: Score
    accuracy: Accuracy
    tiers: dict[str, Tier]  # empty: those that the baseline has, with equal weights

    @property
    def named_ranges(self) -> Tiers:
        return {name: tier.prompt_tokens for name, tier in self.tiers.items()}

    @property
    def ranges(self) -> list[tuple[float, float]]:
        return list(self.named_ranges.values())

    def only(self, names: Iterable[str]) -> "Gate":
        """The gate for some tiers alone. If it has no tiers, these standard ones share 100."""
        names = list(names)
        if self.tiers:
            tiers = {name: self.tiers[name] for name in names}
        else:
            tiers = {name: Tier(100 / len(names), TIER_RANGES[name]) for name in names}
        return msgspec.structs.replace(self, tiers=tiers)


def _read_tiers(tables: Any) -> dict[str, Tier]:
    if not isinstance(tables, dict):
        raise ValueError("tiers must be tables, such as [tiers.4-8K] weight = 20")
    tiers = {}
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise ValueError(f"tier {name} must be a table, such as [tiers.{name}] weight = 20")
        if name not in TIER_RANGES and "prompt_tokens" not in table:
            raise ValueError(
                f"tier {name} needs prompt_tokens = [FROM, TO], "
                f"or one of the names {', '.join(TIER_RANGES)}"
            )
        try:
            tiers[name] = msgspec.convert({"prompt_tokens": TIER_RANGES.get(name), **table}, Tier)
        except msgspec.ValidationError as error:
            raise ValueError(f"tier {name}: {error}") from None
        low, high = tiers[name].prompt_tokens
        if low >= high:
            raise ValueError(f"tier {name}: prompt_tokens must rise from the first to the second")
    ordered = sorted(tiers.items(), key=lambda item: item[1].prompt_tokens)
    for (name, tier), (next_name, next_tier) in pairwise(ordered):
        if tier.prompt_tokens[1] > next_tier.prompt_tokens[0]:
            raise ValueError(f"tiers {name} and {next_name} overlap")
    return dict(ordered)


def load_gate(source: str | Path = CONTEST) -> Gate:
    """The built-in gate by its name, or the one in a TOML file."""
    contest = resources.files("everytoken.judge").joinpath("contest.toml").read_text("utf-8")
    settings = tomllib.loads(contest)
    try:
        if source != CONTEST:
            path = Path(source)
            own = {"name": path.stem, "tiers": {}, **tomllib.loads(read_text(path))}
            for key, value in own.items():
                merges = key in ("limits", "score", "accuracy") and isinstance(value, dict)
                settings[key] = {**settings[key], **value} if merges else value
        gate = msgspec.convert({**settings, "tiers": {}}, Gate)
        return msgspec.structs.replace(gate, tiers=_read_tiers(settings["tiers"]))
    except (ValueError, msgspec.ValidationError) as error:
        raise UserError(f"{source}: not a gate: {error}") from None
