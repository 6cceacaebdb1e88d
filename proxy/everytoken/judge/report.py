"""A run's figures, by tier and in all. As JSON, `Report` is what `report --json` prints."""

from collections import Counter

import msgspec
import numpy as np

from everytoken.judge.runs.run import OK, OUTCOMES, SLO_CODES, TIER_RANGES, Batch, Run
from everytoken.judge.stats import Spread, spread_of, time_covered
from everytoken.meter.formulas import UNKNOWN

# With fewer samples, a P99 is little more than the largest one.
ENOUGH_FOR_P99 = 100


class Goodput(msgspec.Struct, kw_only=True):
    met: int
    missed: int
    requests_per_s: float
    tokens_per_s: float


class Figures(msgspec.Struct, kw_only=True):
    """Token counts and latencies are those of completed requests."""

    requests: int
    completed: int
    outcomes: dict[str, int]
    prompt_tokens: int
    output_tokens: int
    busy_s: float
    requests_per_s: float
    tokens_per_s: float
    concurrency: float | None  # the mean number of open requests while any was open
    goodput: Goodput | None
    ttft_s: Spread
    first_answer_s: Spread
    tpot_s: Spread
    itl_s: Spread
    duration_s: Spread

    @property
    def completion(self) -> float:
        return self.completed / self.requests if self.requests else 0.0


class Report(msgspec.Struct, kw_only=True):
    schema: int = 1
    run: str
    source: str
    models: list[str]
    skipped: int
    slo_ttft_s: float | None
    slo_tpot_s: float | None
    tiers: dict[str, Figures]
    total: Figures
    warnings: list[str]


def _worst(batches: list[Batch], name: str) -> Spread:
    """Summaries cannot be pooled. The largest of their figures bounds the pooled one."""
    spreads = [batch.latencies[name] for batch in batches if batch.completed]
    worst = {}
    for figure in Spread.__struct_fields__:
        values = [getattr(spread, figure) for spread in spreads]
        worst[figure] = None if None in values else max(values, default=None)
    return Spread(**worst)


def _latencies(run: Run) -> dict[str, Spread]:
    if not run.detailed:
        names = ("ttft_s", "tpot_s", "itl_s", "duration_s")
        return {"first_answer_s": Spread(), **{name: _worst(run.batches, name) for name in names}}
    rows = run.rows
    return {
        **{name: spread_of(rows[name]) for name in ("ttft_s", "first_answer_s", "tpot_s")},
        "itl_s": run.pooled_gaps().spread(),
        "duration_s": spread_of(rows["duration_s"][rows["outcome"] == OK]),
    }


def outcomes_of(run: Run) -> Counter[str]:
    if run.source == "bench":
        completed = sum(batch.completed for batch in run.batches)
        failed = sum(batch.requests for batch in run.batches) - completed
        return +Counter(ok=completed, failed=failed)
    counts = np.bincount(run.requests["outcome"]).tolist()
    return +Counter(dict(zip(OUTCOMES, counts, strict=False)))


def figures_of(run: Run) -> Figures:
    requests, outcomes = run.requests, outcomes_of(run)
    if run.source == "bench":
        prompt_tokens = sum(batch.prompt_tokens for batch in run.batches)
        output_tokens = sum(batch.output_tokens for batch in run.batches)
        busy_s = sum(batch.busy_s for batch in run.batches)
    else:
        ok = requests["outcome"] == OK
        prompt_tokens = int(np.nansum(requests["prompt_tokens"][ok]))
        output_tokens = int(requests["output_tokens"][ok].sum())
        busy_s = time_covered(requests["started_s"], requests["duration_s"])

    def rate(amount: float) -> float:
        return float(amount / busy_s) if busy_s else 0.0

    met = requests["slo"] == SLO_CODES[True]
    goodput = Goodput(
        met=int(met.sum()),
        missed=int((requests["slo"] == SLO_CODES[False]).sum()),
        requests_per_s=rate(met.sum()),
        tokens_per_s=rate(requests["output_tokens"][met].sum()),
    )
    return Figures(
        requests=outcomes.total(),
        completed=outcomes["ok"],
        outcomes=dict(outcomes),
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        busy_s=float(busy_s),
        requests_per_s=rate(outcomes["ok"]),
        tokens_per_s=rate(output_tokens),
        concurrency=rate(requests["duration_s"].sum()) if run.detailed else None,
        goodput=goodput if run.detailed else None,
        **_latencies(run),
    )


def by_tier(run: Run) -> dict[str, Run]:
    """The tiers that have a request, shortest first."""
    parts = {name: run.within(edges) for name, edges in TIER_RANGES.items()}
    parts[UNKNOWN] = run.within()
    return {name: part for name, part in parts.items() if len(part.rows) or part.batches}


def few_for_p99(completed: dict[str, int]) -> list[str]:
    """The warning, if any tier has some completed requests and too few."""
    few = [f"{name} ({count})" for name, count in completed.items() if 0 < count < ENOUGH_FOR_P99]
    why = f"under {ENOUGH_FOR_P99}, it is close to the slowest one"
    return [f"too few requests for a P99 in {', '.join(few)}: {why}"] if few else []


def build_report(run: Run) -> Report:
    tiers = {name: figures_of(part) for name, part in by_tier(run).items()}
    total = figures_of(run)
    warnings = list(run.warnings)
    if not total.completed:
        warnings.append("no request completed")
    warnings += few_for_p99({name: tier.completed for name, tier in tiers.items()})
    if not run.detailed:
        warnings.append(
            "without --save-detailed a bench result has no goodput, "
            "and each latency over all tiers is the worst tier's"
        )
    return Report(
        run=str(run.path),
        source=run.source,
        models=run.models,
        skipped=run.skipped,
        slo_ttft_s=run.slo.ttft_s,
        slo_tpot_s=run.slo.tpot_s,
        tiers=tiers,
        total=total,
        warnings=warnings,
    )
