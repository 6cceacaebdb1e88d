"""A gate: the limits, tiers and weights that a candidate is judged by, and its score."""

import math
import re
import sys
from collections.abc import Iterable
from importlib import resources
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Meta

from everytoken.errors import UserError
from everytoken.files import MAX_NESTING, read_text
from everytoken.store.run import TIER_RANGES, Tiers

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

CONTEST, SERVICE = "contest", "service"
_MAX_BYTES = 64 << 10
# A figure exactly at its limit passes, whatever floating point makes of it.
TOLERANCE = 1e-9

_Positive = Annotated[float, Meta(gt=0)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Amount = Annotated[float, Meta(ge=0)]
_Ratio = Annotated[float, Meta(ge=1)]
TaskName = Literal["hotpotqa", "gov_report", "retrieval", "aggregation"]


class _Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A misspelt limit must not pass for an absent one."""


class Limits(_Table, frozen=True):
    ttft_p99_ratio: _Positive
    tpot_p99_ratio: _Positive
    completion_drop: _Share
    ttft_p99_s: _Positive = math.inf
    tpot_p99_s: _Positive = math.inf


class ServiceLimits(Limits, frozen=True, kw_only=True):
    duration_p99_ratio: _Positive
    duration_p99_s: _Positive = math.inf
    ttft_p50_ratio: _Positive
    tpot_p50_ratio: _Positive
    duration_p50_ratio: _Positive
    throughput_drop: _Share
    negligible_s: _Amount
    negligible_tpot_s: _Amount
    gap_p50_ratio: _Positive
    gap_p99_ratio: _Positive
    gap_p99_s: _Positive = math.inf
    negligible_gap_s: _Amount
    slowed_share: _Share
    slo_ttft_s: _Positive | None = None
    slo_tpot_s: _Positive | None = None
    slo_gap_s: _Positive | None = None
    slo_share: _Share = 0.0

    def __post_init__(self) -> None:
        if self.slo_share and not (self.slo_ttft_s or self.slo_tpot_s or self.slo_gap_s):
            raise ValueError("slo_share needs slo_ttft_s, slo_tpot_s or slo_gap_s")


class Behaviour(_Table, frozen=True):
    finish_shift: _Share
    reasoning_shift: _Share
    tool_call_ratio: _Ratio
    length_ratio: _Ratio
    degenerate_rise: _Share
    repeat_rise: _Share
    unrelated_share: _Share
    changed_share: _Share
    broken_share: _Share
    tool_shift: _Share
    invalid_call_rise: _Share
    length_shift: _Share
    prompt_ratio: _Ratio


class Evidence(_Table, frozen=True):
    min_requests: Annotated[int, Meta(ge=1)]
    min_coverage: _Share
    false_alarms: Annotated[float, Meta(gt=0, lt=1)]


class Tier(_Table, frozen=True):
    weight: Annotated[float, Meta(ge=0, le=1e9)]
    prompt_tokens: tuple[Annotated[float, Meta(ge=0)], _Positive]  # at least, and less than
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
    base: ClassVar[Literal["contest", "service"]]
    name: str
    limits: Limits
    accuracy: Accuracy
    tiers: dict[str, Tier]  # empty: those that the baseline has, with equal weights

    @property
    def named_ranges(self) -> Tiers:
        return {name: tier.prompt_tokens for name, tier in self.tiers.items()}

    @property
    def ranges(self) -> list[tuple[float, float]]:
        return list(self.named_ranges.values())

    def only(self: "_Gate", names: Iterable[str]) -> "_Gate":
        """The gate for some tiers alone. If it has no tiers, these standard ones share 100."""
        names = list(names)
        if self.tiers:
            tiers = {name: self.tiers[name] for name in names}
        else:
            tiers = {name: Tier(100 / len(names), TIER_RANGES[name]) for name in names}
        return msgspec.structs.replace(self, tiers=tiers)


_Gate = TypeVar("_Gate", bound=Gate)


class ContestGate(Gate, frozen=True):
    base = "contest"
    score: Score


class ServiceGate(Gate, frozen=True):
    """Its tiers only divide the requests: those outside them are judged too."""

    base = "service"
    limits: ServiceLimits
    behaviour: Behaviour
    evidence: Evidence
    tenants: dict[str, ServiceLimits] = {}  # in place of `limits`


def _read_tiers(tables: Any, defaults: dict[str, float]) -> dict[str, Tier]:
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
            fields = {"prompt_tokens": TIER_RANGES.get(name), **defaults, **table}
            tiers[name] = msgspec.convert(fields, Tier)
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


def _built_in(name: str) -> dict[str, Any]:
    text = resources.files("everytoken.gate").joinpath(f"{name}.toml").read_text("utf-8")
    settings = tomllib.loads(text)
    if name == SERVICE:
        settings["accuracy"] = _built_in(CONTEST)["accuracy"] | settings["accuracy"]
    return {"tiers": {}, **settings}


def _read_toml(path: Path) -> dict[str, Any]:
    if not path.exists():
        raise UserError(f"--gate {path} is neither `service`, `contest` nor a file")
    text = read_text(path, max_bytes=_MAX_BYTES)
    # The parser's time and memory grow with the square of a key's depth.
    bare = re.sub(r"""#.*|"(?:[^"\\\n]|\\.)*"|'[^'\n]*'""", "", text)
    depths = accumulate(1 if mark in "[{" else -1 for mark in re.findall(r"[][{}]", bare))
    dots = (key.count(".") for key in re.split(r"[,=\n]", bare))
    if max([*depths, *dots]) > MAX_NESTING:
        raise ValueError(f"nested deeper than the limit of {MAX_NESTING} levels")
    return dict(tomllib.loads(text))


def _convert(settings: dict[str, Any], kind: type[_Gate], *, weighs: bool) -> _Gate:
    gate = msgspec.convert({**settings, "tiers": {}}, kind)
    tiers = _read_tiers(settings["tiers"], defaults={} if weighs else {"weight": 1.0})
    return msgspec.structs.replace(gate, tiers=tiers)


def contest_gate() -> ContestGate:
    return _convert(_built_in(CONTEST), ContestGate, weighs=True)


def service_gate() -> ServiceGate:
    return _convert(_built_in(SERVICE), ServiceGate, weighs=False)


def _base_of(own: dict[str, Any]) -> str:
    """`service`, unless the file names a base or has what only `contest` has."""
    if "base" in own:
        if own["base"] not in (CONTEST, SERVICE):
            raise ValueError(f'base must be "{SERVICE}" or "{CONTEST}"')
        return str(own["base"])
    tiers = own["tiers"].values() if isinstance(own["tiers"], dict) else ()
    is_weighed = any(isinstance(tier, dict) and "weight" in tier for tier in tiers)
    return CONTEST if "score" in own or is_weighed else SERVICE


def _read_tenants(tables: Any, limits: ServiceLimits) -> dict[str, ServiceLimits]:
    if not isinstance(tables, dict) or not all(isinstance(one, dict) for one in tables.values()):
        raise ValueError("tenants must be tables, such as [tenants.batch] ttft_p99_ratio = 3")
    tenants = {}
    for name, table in tables.items():
        try:
            tenants[name] = msgspec.convert(msgspec.structs.asdict(limits) | table, ServiceLimits)
        except msgspec.ValidationError as error:
            raise ValueError(f"tenant {name}: {error}") from None
    return tenants


def load_gate(source: str | Path = SERVICE) -> ContestGate | ServiceGate:
    """A built-in gate by its name, or the one in a TOML file."""
    if source in (CONTEST, SERVICE):
        return contest_gate() if source == CONTEST else service_gate()
    path, hint = Path(source), ""
    try:
        own = {"name": path.stem, "tiers": {}, **_read_toml(path)}
        settings = _built_in(base := _base_of(own))
        own.pop("base", None)
        for key, value in own.items():
            merges = key != "tiers" and all(isinstance(v, dict) for v in (value, settings.get(key)))
            settings[key] = {**settings[key], **value} if merges else value
        if base == SERVICE:
            tenants = settings.pop("tenants", {})
            gate = _convert(settings, ServiceGate, weighs=False)
            return msgspec.structs.replace(gate, tenants=_read_tenants(tenants, gate.limits))
        limits = settings["limits"] if isinstance(settings["limits"], dict) else {}
        service_only = {*ServiceGate.__struct_fields__, *ServiceLimits.__struct_fields__}
        service_only -= {*ContestGate.__struct_fields__, *Limits.__struct_fields__}
        hint = f'; it needs base = "{SERVICE}"' if service_only & {*settings, *limits} else ""
        return _convert(settings, ContestGate, weighs=True)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise UserError(f"{source}: not a gate: {error}{hint}") from None
