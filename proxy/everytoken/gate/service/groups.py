"""The groups in which requests are judged, so that a small one cannot die unseen among the rest."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import msgspec
import numpy as np
import polars as pl

from everytoken.gate.gate import ServiceGate, ServiceLimits
from everytoken.gate.matching import Runs
from everytoken.gate.part import Part
from everytoken.gate.service.checks import Check
from everytoken.gate.sides import Sides
from everytoken.gate.verdict import Trait
from everytoken.meter.formulas import UNKNOWN
from everytoken.store.run import TIER_RANGES
from everytoken.store.stats import Ints

WHOLE = "all requests"
_OTHER = "other"
_SAME_MIX = 0.15  # the share of requests that may be of other kinds, for a sum to be compared
_NONE: Ints = np.zeros(0, np.int64)

Places = tuple[Ints, Ints, Ints]  # in the baseline's rows, the candidate's, and the unsent


def ranges_of(gate: ServiceGate) -> dict[str, list[tuple[float, float]]]:
    """Tiers that hold every request between them. No range stands for an unknown length."""
    named = {name: [edges] for name, edges in (gate.named_ranges or TIER_RANGES).items()}
    edges = [0, *(edge for (pair,) in named.values() for edge in pair), math.inf]
    if gaps := [
        (low, high) for low, high in zip(edges[::2], edges[1::2], strict=True) if low < high
    ]:
        named[f"{_OTHER} sizes" if _OTHER in named else _OTHER] = gaps
    return {**named, f"{UNKNOWN} size" if UNKNOWN in named else UNKNOWN: []}


@dataclass(eq=False)
class Group:
    name: str
    split: str  # the way of dividing the requests that it comes from
    places: Places
    sides: Sides
    limits: ServiceLimits
    checks: list[Check] = field(default_factory=list)
    lacks: list[str] = field(default_factory=list)  # of evidence, each with the next step
    behaviour: dict[str, Trait] = field(default_factory=dict)

    @cached_property
    def has_same_mix(self) -> bool:
        """Of models, tiers and routes. If not, a difference may lie in the traffic."""
        if self.sides.is_paired:
            return True
        kinds = [rows["model"] ^ rows["tier"] ^ rows["route"] for rows in self.sides.completed_rows]
        if self.split == "tier" or not self.sides.detailed or not all(map(len, kinds)):
            return self.split == "tier" or len(np.unique(np.concatenate(kinds))) <= 1
        places = np.unique(np.concatenate(kinds), return_inverse=True)[1]
        weights = np.repeat([1 / len(kinds[0]), -1 / len(kinds[1])], list(map(len, kinds)))
        return bool(np.abs(np.bincount(places, weights)).sum() / 2 <= _SAME_MIX)


class Groups:
    """Groups with the same requests are one, under the first name that it gets.

    A tenant with limits of its own is in no group with others.
    """

    def __init__(self, runs: Runs, gate: ServiceGate) -> None:
        self._runs, self._gate = runs, gate
        self._known: dict[tuple[bytes, ...], Group] = {}
        ranges = ranges_of(gate)
        tiers = [
            pl.when(pl.col("size").is_between(*edges, closed="left")).then(pl.lit(name))
            for name, own in ranges.items()
            for edges in own
        ]
        self._frames = [
            rows.select(
                pl.col("model").fill_null("").replace("", UNKNOWN),
                "route",
                "tenant",
                tier=pl.coalesce(*tiers, pl.lit(list(ranges)[-1])).cast(pl.Enum(list(ranges))),
                own=pl.when(pl.col("tenant").is_in(list(gate.tenants))).then("tenant"),
            ).with_row_index()
            for rows in (runs.baseline.rows, runs.candidate.rows, runs.unsent)
        ]
        self.whole = Part(*runs.both)
        self._has_models = pl.concat(self._frames)["model"].n_unique() > 1
        self.by_model_and_tier = self._add("tier", "model", "tier", is_shown=True)
        self.by_model = self._add("sum", "model", is_shown=True)
        # One for all who share the gate's limits, and one for each tenant that does not.
        self.by_limits = self._add("sum", is_shown=True)
        self._add("route", "model", "route")
        if any(frame["tenant"].count() for frame in self._frames):
            self._add("tenant", "tenant")
            self._add("tenant's route", "tenant", "model", "route")

    def __iter__(self) -> Iterator[Group]:
        return iter(self._known.values())

    def split(self, *columns: str) -> dict[tuple[str | None, ...], Places]:
        """The places of the requests with each of these columns' values."""
        found: dict[tuple[str | None, ...], list[Ints]] = {}
        keys = pl.concat(frame.select(columns) for frame in self._frames).unique().sort(columns)
        for key in keys.iter_rows():
            found[key] = [_NONE] * len(self._frames)
        for at, frame in enumerate(self._frames):
            parts = frame.group_by(columns).agg("index")
            for key, places in zip(parts.select(columns).iter_rows(), parts["index"], strict=True):
                found[key][at] = places.to_numpy().astype(np.int64)
        return {key: (old, new, unsent) for key, (old, new, unsent) in found.items()}

    def part_at(self, places: Places) -> Part:
        if all(len(own) == len(rows) for own, rows in zip(places, self.whole.rows, strict=False)):
            return self.whole
        before, after = (
            replace(run, rows=run.rows[own], gaps={})
            for run, own in zip(self._runs.both, places, strict=False)
        )
        return Part(before, after)

    def _name(self, values: dict[str, str | None]) -> str:
        words: list[str | None] = []
        if (tenant := values.get("own") or values.get("tenant")) or "tenant" in values:
            words.append(f"tenant {tenant}" if tenant else "no tenant")
        words += [values.get("model") if self._has_models else None]
        words += [values.get("route"), values.get("tier")]
        return ", ".join(filter(None, words)) or ("other tenants" if self._gate.tenants else WHOLE)

    def _limits(self, values: dict[str, str | None], places: Places) -> ServiceLimits:
        if own := values["own"]:
            return self._gate.tenants[own]
        limits = self._gate.limits
        if tier := self._gate.tiers.get(values.get("tier") or ""):
            return msgspec.structs.replace(
                limits,
                ttft_p99_ratio=tier.ttft_p99_ratio or limits.ttft_p99_ratio,
                ttft_p99_s=tier.ttft_p99_s or limits.ttft_p99_s,
            )
        # A tier's own limit would be undone if a sum were held to the common one.
        loosened = [name for name, tier in self._gate.tiers.items() if tier.ttft_p99_ratio]
        if loosened and self._frames[1]["tier"].gather(places[1]).is_in(loosened).any():
            return msgspec.structs.replace(limits, ttft_p99_ratio=math.inf)
        return limits

    def _add(
        self, split: str, *columns: str, is_shown: bool = False
    ) -> dict[tuple[str | None, ...], Group]:
        """By the tenant with its own limits or None, and then by `columns`."""
        added = {}
        for key, places in self.split("own", *columns).items():
            identity = tuple(own.tobytes() for own in places)
            if identity not in self._known:
                values = dict(zip(("own", *columns), key, strict=True))
                before, after = self.whole.rows
                self._known[identity] = Group(
                    name=self._name(values),
                    split=split,
                    places=places,
                    sides=self.part_at(places)
                    if is_shown
                    else Sides(before[places[0]], after[places[1]]),
                    limits=self._limits(values, places),
                )
            added[key] = self._known[identity]
        return added
