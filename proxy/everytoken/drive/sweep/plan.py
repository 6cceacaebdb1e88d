"""A sweep's settings, with all that can be checked before an engine starts."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path

from everytoken.drive.accuracy.plan import Plan as AccuracyPlan
from everytoken.drive.accuracy.plan import make_plan
from everytoken.drive.sweep.variants import KERNELS, Variant
from everytoken.errors import UserError
from everytoken.gate.gate import CONTEST, ContestGate, ServiceGate, load_gate
from everytoken.launch.command import Launch, plan_launch
from everytoken.launch.flags import read_flags
from everytoken.launch.rules import Finding, breaches, review_variables
from everytoken.selection import Selection
from everytoken.store.run import TIER_RANGES


@dataclass(frozen=True)
class Load:
    """What `vllm bench serve` sends in each tier. The defaults are the contest's."""

    requests: int = 50
    output_tokens: int = 1024
    concurrency: int = 1
    warmups: int = 2
    seed: int = 0


@dataclass(frozen=True)
class AccuracyCheck:
    """The arguments of `everytoken accuracy`."""

    data: Sequence[Path]
    perplexity: Path | None
    length: int
    samples: int | None
    seed: int
    has_tasks: bool

    def plan(self) -> AccuracyPlan:
        return make_plan(
            data=self.data,
            tasks=self._tasks,
            perplexity=self.perplexity,
            length=self.length,
            samples=self.samples,
            seed=self.seed,
        )

    def arguments(self) -> list[str]:
        words = [f"--length={self.length}", f"--seed={self.seed}"]
        words += [f"--data={path.absolute()}" for path in self.data]
        words += [f"--task={name}" for name in self._tasks]
        words += [f"--perplexity={self.perplexity.absolute()}"] if self.perplexity else []
        return words + ([f"--samples={self.samples}"] if self.samples else [])

    @property
    def _tasks(self) -> list[str]:
        # Given a text and no task file, `accuracy` measures perplexity alone unless told more.
        is_both = self.has_tasks and self.perplexity and not self.data
        return ["retrieval", "aggregation"] if is_both else []


@dataclass(frozen=True)
class Recording:
    """Recorded traffic as the load, in place of the benchmark's tiers."""

    path: Path
    selection: Selection
    concurrency: int | None  # None: at the recorded times
    weights: dict[str, float] = field(default_factory=dict)  # of tenants, in variants that pace

    def weight_options(self) -> list[str]:
        return [f"--tenant-weight={name}={weight}" for name, weight in sorted(self.weights.items())]

    def arguments(self) -> list[str]:
        """Of `everytoken replay`. Times are spelt out, since an age would move between variants."""
        words = ["--greedy", *(f"--tenant={name}" for name in sorted(self.selection.tenants))]
        for name, unix_s in (("since", self.selection.since_s), ("until", self.selection.until_s)):
            if math.isfinite(unix_s):
                words.append(f"--{name}={datetime.fromtimestamp(unix_s, timezone.utc).isoformat()}")
        return words + ([f"--concurrency={self.concurrency}"] if self.concurrency else [])


@dataclass(frozen=True)
class Plan:
    model: str
    flags: list[str]  # for the baseline and every variant
    profile: str | None
    baseline: Variant
    variants: list[Variant]
    gate: ContestGate | ServiceGate
    load: Load
    prompts: list[str] = field(default_factory=list)  # none: random ones
    recording: Recording | None = None
    accuracy: AccuracyCheck | None = None
    keeps_rules: bool = True
    has_control: bool = True
    timeout_s: float = 1800.0

    def flags_of(self, variant: Variant) -> list[str]:
        return [*self.flags, *variant.flags]

    def env_of(self, variant: Variant) -> dict[str, str]:
        """Unlike `serve`, a sweep runs stock vLLM until it is told otherwise."""
        return {KERNELS: "off", **os.environ, **variant.env}

    def launch_of(self, variant: Variant) -> Launch:
        return plan_launch(self.model, self.flags_of(variant), self.profile, self.env_of(variant))

    def breaches_of(self, variant: Variant) -> list[Finding]:
        flags = read_flags([self.model, *self.flags_of(variant)])
        return [*breaches(flags), *review_variables(self.env_of(variant))]

    def refusals_of(self, variant: Variant) -> list[str]:
        """The rules that a variant breaks and the baseline does not."""
        shared = self.breaches_of(self.baseline)
        own = [str(finding) for finding in self.breaches_of(variant) if finding not in shared]
        return own if self.keeps_rules else []

    def check(self) -> None:
        self.launch_of(self.baseline)
        for variant in self.variants:
            try:
                if not self.refusals_of(variant):
                    self.launch_of(variant)
            except UserError as error:
                raise UserError(f"{variant.name}: {error}") from None
        limits = self.gate.accuracy
        if limits.required and not (self.accuracy and self.accuracy.has_tasks):
            raise UserError(f"the gate {self.gate.name} requires accuracy: give --accuracy")
        needs_text = isinstance(self.gate, ContestGate) and math.isfinite(limits.perplexity_rise)
        if needs_text and not (self.accuracy and self.accuracy.perplexity):
            raise UserError(f"the gate {self.gate.name} limits perplexity: give --perplexity FILE")


def gate_with_tiers(
    source: str, wanted: Sequence[str], has_prompts: bool
) -> ContestGate | ServiceGate:
    """The gate, with the tiers to run from the shortest up."""
    gate = load_gate(source)
    known = list(gate.tiers or TIER_RANGES)
    for name in wanted:
        if name not in known:
            raise UserError(f"the gate {gate.name} has no tier {name}: it has {', '.join(known)}")
    if not wanted:
        wanted = known if gate.tiers or has_prompts else list(load_gate(CONTEST).tiers)
    return gate.only(name for name in known if name in wanted)
