"""The order of a sweep: the baseline, then each variant from the shortest tier up."""

import asyncio
import signal
from dataclasses import replace
from pathlib import Path

import msgspec

from everytoken import units
from everytoken.drive.sweep.folder import REPLAY, SweepFolder, VariantFolder, save
from everytoken.drive.sweep.plan import Plan
from everytoken.drive.sweep.prompts import TierPrompts, Workload
from everytoken.drive.sweep.ranking import Entry, Ranking, judged, rank
from everytoken.drive.sweep.station import Station
from everytoken.drive.sweep.variants import CONTROL, KERNELS, Variant
from everytoken.errors import UserError, printable
from everytoken.gate.compare import Measured, compare
from everytoken.gate.gate import CONTEST, ContestGate, ServiceGate
from everytoken.gate.matching import match
from everytoken.gate.verdict import Comparison
from everytoken.launch.display import LogDisplay
from everytoken.launch.profiles import NOTICES
from everytoken.store.accuracy import AccuracyResult, load_accuracy
from everytoken.store.bench import read_bench
from everytoken.store.load import load_run
from everytoken.store.run import Run, Slo

_STEADY = 0.05  # how far the baseline's throughput may drift without a warning


def _step_name(plan: Plan, tier: str) -> str:
    return "the replay" if plan.recording else f"tier {tier}"


class _Trial:
    """One variant's turn. Its engine starts only when a step is found to be missing."""

    def __init__(self, plan: Plan, variant: Variant, out: Path, display: LogDisplay) -> None:
        self.variant = variant
        self.folder = VariantFolder(out, variant)
        self._plan = plan
        self._display = display
        self._station: Station | None = None

    async def station(self) -> Station:
        if self._station is None:
            self._station = Station(self._plan, self.variant, self.folder, self._display)
            self.folder.started(await self._station.start())
        return self._station

    async def identity(self) -> tuple[str, str]:
        """The same for engines that differ in nothing."""
        if self.folder.configuration is None:
            await self.station()
        configuration = self.folder.configuration
        assert configuration is not None
        # `auto` can name the same kernels as `all`, and yet leave some shapes to stock.
        uses_kernels = configuration.kernels not in (None, "none")
        asked = self._plan.env_of(self.variant)[KERNELS].replace(" ", "").split(",")
        return configuration.identity, ",".join(sorted(asked)) * uses_kernels

    async def benchmark(self, tier: str, workload: Workload) -> None:
        if self.folder.result(tier).exists():
            step = _step_name(self._plan, tier)
            said = f"{self.variant.name}: {step} is taken from {self.folder.path}"
            self._display.say(printable(said))
            return
        if self._plan.recording:
            return await (await self.station()).replay(self._plan.recording)
        # With one seed, the tiers' random prompts would begin alike and share the prefix cache.
        seed = self._plan.load.seed + list(workload.tiers).index(tier)
        await (await self.station()).benchmark(tier, workload.tiers[tier], seed)

    async def measure_accuracy(self) -> None:
        file = self.folder.accuracy
        if self._plan.accuracy and not (file.exists() and load_accuracy(file).complete):
            await (await self.station()).measure_accuracy()

    def run_of(self, tiers: list[str]) -> Run:
        if self._plan.recording:
            return load_run(self.folder.traces)
        files = list(map(self.folder.result, tiers))
        return read_bench(
            str(self.folder.path), files, tiers=self._plan.gate.named_ranges, slo=Slo()
        )

    async def end(self) -> None:
        if self._station is not None:
            await self._station.stop()


class _Sweep:
    def __init__(self, plan: Plan, folder: SweepFolder, display: LogDisplay) -> None:
        self._plan = plan
        self._folder = folder
        self._display = display
        self._baseline, self._control, *self._trials = (
            _Trial(plan, variant, folder.path, display)
            for variant in (plan.baseline, replace(plan.baseline, name=CONTROL), *plan.variants)
        )
        self._workload = Workload()
        self._is_baseline_out = False
        self._measured: dict[
            tuple[str, str], str
        ] = {}  # variants' names by their engines' identity

    async def run(self) -> Ranking:
        plan = self._plan
        hardware = plan.launch_of(plan.baseline).hardware.description
        self._display.say(f"the baseline and {len(self._trials)} variant(s), on {hardware}")
        try:
            entries = [await self._measure_baseline()]
        except UserError as error:
            raise UserError(f"baseline: {error}") from None
        finally:
            await self._baseline.end()
        for number, trial in enumerate(self._trials, 1):
            name = trial.variant.name
            self._display.say(f"variant {number} of {len(self._trials)}: {name}")
            try:
                entry = await self._try(trial)
            except UserError as error:
                entry = Entry(name=name, status="error", reasons=[str(error)])
            finally:
                await trial.end()
            entry.configuration = trial.folder.configuration
            self._display.say(printable(": ".join([name, entry.status, *entry.reasons[:1]])))
            entries.append(entry)
        drift, warnings = None, self._warnings()
        if plan.has_control and any(entry.comparison for entry in entries):
            drift = await self._measure_drift(warnings)
        return rank(
            entries,
            model=plan.model,
            gate=plan.gate,
            drift=drift,
            warnings=warnings,
            is_baseline_out=self._is_baseline_out,
        )

    def _gate_for(self, tiers: list[str]) -> ContestGate | ServiceGate:
        return self._plan.gate if self._plan.recording else self._plan.gate.only(tiers)

    async def _measure_drift(self, warnings: list[str]) -> float | None:
        """Resampling a run's requests cannot show a machine that got warmer, or busier."""
        trial, tier = self._control, next(iter(self._workload.tiers))
        if trial.folder.result(tier) != self._folder.latest_result():
            trial.folder.clear()
        try:
            await trial.benchmark(tier, self._workload)
            comparison = self._compare(trial, [tier], is_final=False)
        except UserError as error:
            warnings.append(f"drift is unknown, because {CONTROL} failed: {error}")
            return None
        finally:
            await trial.end()
        if self._plan.recording:
            figure, drift = "speed", comparison.speed.change if comparison.speed else None
        else:
            figure = f"tokens/s in tier {tier}"
            drift = comparison.tiers[tier].changes["tokens_per_s"].change
        if drift is None or abs(drift) > _STEADY:
            warnings.append(
                f"the machine is not steady: the baseline's own {figure} moved by "
                f"{units.change(drift)} during the sweep, so the variants' results are in doubt"
            )
        return drift

    async def _measure_baseline(self) -> Entry:
        trial = self._baseline
        self._measured[await trial.identity()] = trial.variant.name
        if self._plan.recording:
            workload: Workload | None = Workload(tiers={REPLAY: TierPrompts()})
        else:
            workload = self._folder.load_workload()
        if workload is None:
            workload = await (await trial.station()).make_workload()
            self._folder.save_workload(workload)
        self._workload = workload
        for warning in workload.warnings:
            self._display.say(printable(warning))
        for tier in workload.tiers:
            await trial.benchmark(tier, workload)
            if trial.run_of([tier]).completed.is_empty():
                trial.folder.result(tier).unlink()  # so that the same command tries again
                step = _step_name(self._plan, tier)
                raise UserError(f"no request completed in {step} (see {trial.folder.path})")
        await trial.measure_accuracy()
        if self._plan.accuracy:
            _require_answers(load_accuracy(trial.folder.accuracy))
        itself = self._compare(trial, list(workload.tiers), is_final=True)
        entry = judged(trial.variant.name, itself, "baseline")
        # A gate's absolute limits can fail the baseline too. It still sets the score to beat.
        self._is_baseline_out = itself.verdict == "fail"
        return msgspec.structs.replace(
            entry,
            score=itself.parity_score,
            comparison=None,
            configuration=trial.folder.configuration,
        )

    async def _try(self, trial: _Trial) -> Entry:
        name = trial.variant.name
        if refusals := self._plan.refusals_of(trial.variant):
            return Entry(name=name, status="refused", reasons=refusals)
        identity = await trial.identity()
        if twin := self._measured.get(identity):
            reasons = [f"vLLM runs it with the same configuration as {twin}"]
            return Entry(name=name, status="identical", identical_to=twin, reasons=reasons)
        entry = await self._measure(trial)
        self._measured[identity] = name
        return entry

    async def _measure(self, trial: _Trial) -> Entry:
        name, tiers = trial.variant.name, list(self._workload.tiers)
        await trial.benchmark(tiers[0], self._workload)
        if tiers[1:] or self._plan.accuracy:
            first = self._compare(trial, tiers[:1], is_final=False)
            if first.verdict == "fail":
                return judged(name, first, "dropped")
        for tier in tiers[1:]:
            await trial.benchmark(tier, self._workload)
        await trial.measure_accuracy()
        comparison = self._compare(trial, tiers, is_final=True)
        return judged(name, comparison, comparison.verdict)

    def _compare(self, trial: _Trial, tiers: list[str], *, is_final: bool) -> Comparison:
        gate, accuracy = self._gate_for(tiers), None
        if not is_final:
            optional = msgspec.structs.replace(gate.accuracy, required=False)
            gate = msgspec.structs.replace(gate, accuracy=optional)
        elif self._plan.accuracy:
            accuracy = Measured(
                baseline=load_accuracy(self._baseline.folder.accuracy),
                candidate=load_accuracy(trial.folder.accuracy),
            )
        runs = match(baseline=self._baseline.run_of(tiers), candidate=trial.run_of(tiers))
        return compare(runs, gate, accuracy)

    def _warnings(self) -> list[str]:
        plan = self._plan
        warnings = list(self._workload.warnings)
        if plan.profile == "dev":
            warnings.append(NOTICES["dev"])
        elif plan.profile is None and plan.gate.name == CONTEST:
            warnings.append("the contest's locked flags are set only by --profile bench")
        if plan.keeps_rules and (shared := plan.breaches_of(plan.baseline)):
            warnings.append(
                f"the baseline breaks the rules: {'; '.join(map(str, shared))}. They are the "
                "contest's, and --no-rules or --gate service sets them aside"
            )
        return warnings


def _require_answers(baseline: AccuracyResult) -> None:
    """A task that the baseline could not answer at all would check no variant."""
    unanswered = {name: task.errors for name, task in baseline.tasks.items() if not task.answered}
    if baseline.perplexity and baseline.perplexity.value is None:
        unanswered["perplexity"] = baseline.perplexity.errors
    for name, errors in unanswered.items():
        raise UserError(f"{name} could not be measured: {next(iter(errors), 'no answer')}")


def sweep(plan: Plan, out: Path, display: LogDisplay) -> Ranking:
    """Results that `out` already holds are used, not measured again."""
    plan.check()
    folder = SweepFolder(out)
    try:
        with folder.claimed(plan):
            ranking = asyncio.run(_until_signalled(_Sweep(plan, folder, display)))
            save(folder.ranking, ranking)
    except OSError as error:
        raise UserError(f"the sweep in {out} cannot go on: {error}") from None
    return ranking


async def _until_signalled(job: _Sweep) -> Ranking:
    task = asyncio.ensure_future(job.run())
    loop, numbers = asyncio.get_running_loop(), (signal.SIGINT, signal.SIGTERM)

    def interrupt() -> None:
        task.cancel()
        for number in numbers:  # a second signal must not cut the clean-up short
            loop.add_signal_handler(number, lambda: None)

    for number in numbers:
        loop.add_signal_handler(number, interrupt)
    try:
        return await task
    except asyncio.CancelledError:
        raise UserError("interrupted. The same command goes on from here") from None
