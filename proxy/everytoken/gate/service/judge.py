"""Runs every check on each model and tier, and on their sums, and gathers the verdict."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec
import numpy as np

from everytoken.gate import workload
from everytoken.gate.changes import Change
from everytoken.gate.gate import ServiceGate, Tier
from everytoken.gate.matching import Runs
from everytoken.gate.noise import FEWEST
from everytoken.gate.outputs import Outputs
from everytoken.gate.part import Part
from everytoken.gate.service import behaviour, evidence, speed
from everytoken.gate.service.checks import Check, decide
from everytoken.gate.service.traits import Traits, traits_of
from everytoken.gate.verdict import Counts, ModelVerdict, PooledTpot, TierVerdict, Trait, Verdict
from everytoken.meter.formulas import UNKNOWN
from everytoken.report.figures import few_for_p99
from everytoken.store.run import TIER_RANGES, Run

_OTHER = "other"
_SAME_MIX = 0.15  # the share of requests that may lie in other tiers, for a sum to be compared


def ranges_of(gate: ServiceGate) -> dict[str, list[tuple[float, float]]]:
    """Tiers that hold every request between them. No range stands for an unknown length."""
    named = {name: [edges] for name, edges in (gate.named_ranges or TIER_RANGES).items()}
    edges = [0, *(edge for (pair,) in named.values() for edge in pair), math.inf]
    if gaps := [
        (low, high) for low, high in zip(edges[::2], edges[1::2], strict=True) if low < high
    ]:
        named[f"{_OTHER} sizes" if _OTHER in named else _OTHER] = gaps
    return {**named, f"{UNKNOWN} size" if UNKNOWN in named else UNKNOWN: []}


@dataclass
class _Node:
    """A tier of a model, a model, or the whole run. One with a single child is that child."""

    name: str
    part: Part
    tier: Tier | None = None
    children: dict[str, "_Node"] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    lacks: list[str] = field(default_factory=list)
    behaviour: dict[str, Trait] = field(default_factory=dict)

    @property
    def judged(self) -> "_Node":
        return next(iter(self.children.values())).judged if len(self.children) == 1 else self

    def walk(self) -> list["_Node"]:
        """The distinct nodes, each after its children."""
        own = self.judged
        return [*(node for child in own.children.values() for node in child.walk()), own]

    @property
    def has_same_mix(self) -> bool:
        counts = np.array([[n.part.before.completed, n.part.after.completed] for n in self.leaves])
        shares = counts / np.maximum(counts.sum(axis=0), 1)
        return bool(np.abs(shares[:, 0] - shares[:, 1]).sum() / 2 <= _SAME_MIX)

    @property
    def tested(self) -> int:
        """How many of the candidate's completed requests had their speed set against enough."""
        own = self.judged
        counts = own.part.before.completed, own.part.after.completed
        if min(counts) >= FEWEST and own.has_same_mix:
            return counts[1]
        return sum(child.tested for child in own.children.values())

    @property
    def leaves(self) -> list["_Node"]:
        return [node for node in self.walk() if not node.children]

    def said(self, status: str) -> list[str]:
        """The breaches with this status, but for a sum's that one of its parts has too."""
        lines = []
        for node in self.walk():
            below = {c.figure for n in node.walk()[:-1] for c in n.checks if c.status == status}
            for check in node.checks:
                is_said = status != "noise" or check.is_worth_a_word
                if check.status == status and check.figure not in below and is_said:
                    lines.append(f"{node.name}: {check.breach}")
        return lines

    @property
    def failures(self) -> list[str]:
        return self.said("fail")

    @property
    def doubts(self) -> list[str]:
        lacks = [f"{node.name}: {lack}" for node in self.walk() for lack in node.lacks]
        unsure = [f"{line}, but so few requests could be noise" for line in self.said("unknown")]
        return lacks + unsure


def _is_forced(run: Run) -> bool:
    return bool(run.replay and run.replay.is_greedy)


def _tiers(part: Part, gate: ServiceGate, prefix: str) -> dict[str, _Node]:
    nodes = {}
    for name, ranges in ranges_of(gate).items():
        before, after = (run.within(*ranges) for run in part.runs)
        if any(len(run.rows) for run in (before, after)):
            nodes[name] = _Node(prefix + name, Part(before, after), tier=gate.tiers.get(name))
    return nodes


def _tree(runs: Runs, gate: ServiceGate) -> _Node:
    root = _Node("all requests", Part(*runs.both))
    models = sorted({model for run in runs.both for model in run.rows["model"].unique()})
    for model in models:
        name = model or UNKNOWN
        if len(models) == 1:
            node = _Node(root.name, root.part, children=_tiers(root.part, gate, ""))
        else:
            part = Part(runs.baseline.of_models(model), runs.candidate.of_models(model))
            node = _Node(name, part, children=_tiers(part, gate, f"{name}, "))
        root.children[name] = node
    return root


def _check(node: _Node, gate: ServiceGate, traits: tuple[Traits, Traits] | None) -> None:
    part, limits = node.part, gate.limits
    node.checks.append(
        speed.completion_check(part.before, part.after, most_drop=limits.completion_drop)
    )
    # A tier's own limit would be undone if the sum were held to the common one.
    has_own_limit = any(leaf.tier and leaf.tier.ttft_p99_ratio for leaf in node.leaves)
    if not node.children:
        node.checks += speed.fixed_checks(part, limits, node.tier)
    if not node.children or (node.has_same_mix and part.detailed):
        node.checks += [
            check
            for check in speed.latency_checks(part, limits, node.tier)
            if not (node.children and has_own_limit and check.figure == "ttft_p99_s")
        ]
        node.checks += speed.throughput_checks(part, limits)
        if traits:
            checks, node.behaviour = behaviour.conduct_of(part, traits, gate.behaviour)
            node.checks += checks


def _verdict(failures: Iterable[str], doubts: Iterable[str]) -> Verdict:
    return "fail" if any(failures) else "unknown" if any(doubts) else "pass"


def _changes(part: Part) -> dict[str, Change]:
    changes = part.changes()
    if not part.is_speed_bound:  # it is the offered load
        changes["tokens_per_s"] = msgspec.structs.replace(
            changes["tokens_per_s"], change=None, interval=None, finding="unknown"
        )
    return changes


class ServiceJudgement:
    def __init__(self, runs: Runs, gate: ServiceGate, outputs: Outputs | None) -> None:
        self._gate = gate
        self._root = root = _tree(runs, gate)
        self.whole = root.part
        traits = traits_of(runs) if runs.has_answers else None
        scale = self.whole.after.requests / self.whole.before.requests
        for node in root.walk():
            _check(node, gate, traits)
            if not node.children:
                node.lacks += evidence.lacks_in_part(node.part, scale=scale)
        if traits:
            # Against a greedy replay, the candidate must have been sent greedy requests too.
            is_greedy = traits[0].is_greedy and _is_forced(runs.baseline) <= _is_forced(
                runs.candidate
            )
            root.judged.checks += behaviour.unrelated_checks(
                outputs, is_greedy=is_greedy, limits=gate.behaviour
            )
        decide((c for node in root.walk() for c in node.checks), gate.evidence.false_alarms)
        self.failures = root.failures
        self.doubts = [*evidence.lacks_in_run(runs, self.whole, gate.evidence), *root.doubts]
        completed = self.whole.after.completed
        if not self.doubts and gate.evidence.min_requests >= FEWEST and root.tested < completed / 2:
            self.doubts.append(
                f"only {root.tested:,} of the candidate's {completed:,} requests are of a model "
                f"and tier that has {FEWEST} or more in both runs"
            )
        self.noise = [f"{line}, but that could be noise" for line in root.said("noise")]

    @property
    def has_changed_behaviour(self) -> bool:
        checks = (check for node in self._root.walk() for check in node.checks)
        return any(check.family == "behaviour" and check.status == "fail" for check in checks)

    def _verdict_of(self, node: _Node, parts: Iterable[_Node] = ()) -> TierVerdict:
        """`parts` are those that it sums up, if they are not its children."""
        nodes = list(parts) or [node.judged]
        failures = [line for one in nodes for line in one.failures]
        doubts = [line for one in nodes for line in one.doubts]
        broken = (c.figure for one in nodes for c in one.checks if c.status == "fail")
        part = node.part
        return TierVerdict(
            verdict=_verdict(failures, doubts),
            reasons=failures or doubts,
            broken=list(dict.fromkeys(broken)),
            baseline=Counts(part.before.requests, part.before.completed),
            candidate=Counts(part.after.requests, part.after.completed),
            ttft_p99_limit_s=speed.p99_limit_s(part, "ttft", self._gate.limits, node.judged.tier),
            changes=_changes(node.judged.part),
            behaviour=node.judged.behaviour,
        )

    def models(self) -> dict[str, ModelVerdict]:
        return {
            name: ModelVerdict(
                **msgspec.structs.asdict(self._verdict_of(model)),
                tiers={tier: self._verdict_of(node) for tier, node in model.children.items()},
            )
            for name, model in self._root.children.items()
        }

    def tiers(self) -> dict[str, TierVerdict]:
        """Each over all models."""
        models = list(self._root.children.values())
        if len(models) == 1:
            return {name: self._verdict_of(node) for name, node in models[0].children.items()}
        return {
            name: self._verdict_of(node, (m.children[name] for m in models if name in m.children))
            for name, node in _tiers(self.whole, self._gate, "").items()
        }

    def tpot(self) -> PooledTpot:
        checks = (c for node in self._root.walk() for c in node.checks if c.figure == "tpot_p99_s")
        statuses = {check.status for check in checks}
        verdict: Verdict = "unknown" if "unknown" in statuses else "pass"
        return PooledTpot(
            verdict="fail" if "fail" in statuses else verdict if statuses else None,
            limit_s=speed.p99_limit_s(self.whole, "tpot", self._gate.limits, None),
            p99_s=self._root.judged.part.latency_change("tpot", 99),
        )

    def speed(self) -> Change | None:
        """None if the runs' mixes of requests are too unlike for one figure."""
        return self.whole.speed_change() if self._root.has_same_mix else None

    def warnings(self) -> list[str]:
        warnings = list(self.noise)
        leaves = self._root.leaves
        for node in leaves:
            before, after = node.part.before, node.part.after
            if after.completed and not before.completed:
                warnings.append(
                    f"{node.name}: the baseline has nothing to set {after.completed:,} request(s) "
                    "against, so only their completion is judged"
                )
            elif not after.requests and not node.lacks:
                warnings.append(f"{node.name}: the candidate has no request, so it is not judged")
            elif differences := workload.tier_differences(node.part.runs, (before, after)):
                warnings.append(f"the workloads differ in {node.name}: {'; '.join(differences)}")
        warnings += few_for_p99(
            {n.name: min(n.part.before.timed, n.part.after.timed) for n in leaves}
        )
        if not self.whole.detailed:
            warnings.append(
                "a bench result without --save-detailed shows neither its noise nor its answers"
            )
        return warnings
