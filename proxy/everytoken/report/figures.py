"""A run's figures, by tier and in all. As JSON, `Report` is what `report --json` prints."""

from collections import Counter
from dataclasses import replace

import msgspec
import numpy as np

from everytoken.meter.formulas import UNKNOWN
from everytoken.store.run import OK, OUTCOMES, SLO_CODES, TIER_RANGES, Batch, Run, Usage
from everytoken.store.stats import ENOUGH_FOR_P99, Spread, spread_of, time_covered

_CAUSES = 20


class Goodput(msgspec.Struct, kw_only=True):
    met: int
    missed: int
    unjudged: int  # not streamed, given up by their clients in time, or refused as mistaken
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

    @property
    def timed(self) -> int:
        """The samples behind its thinnest P99."""
        counts = (self.ttft_s.count, self.tpot_s.count, self.completed)
        return min((count for count in counts if count), default=0)


class Group(Figures, kw_only=True):
    usage: Usage


class Report(msgspec.Struct, kw_only=True):
    schema: int = 1
    run: str
    source: str
    models: list[str]
    dates: tuple[str, str] | None
    selection: str | None
    skipped: int
    slo_ttft_s: float | None
    slo_tpot_s: float | None
    tiers: dict[str, Figures]
    total: Figures
    by: str | None
    groups: dict[str, Group]  # requests without a name are under ""
    causes: dict[str, int]  # why requests failed
    exact: bool  # false if a summary's figures stand in for pooled ones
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
        unjudged=int((requests["slo"] == SLO_CODES[None]).sum()),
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


def few_for_p99(samples: dict[str, int]) -> list[str]:
    """The warning, if any tier has some timed requests and too few."""
    few = [f"{name} ({count})" for name, count in samples.items() if 0 < count < ENOUGH_FOR_P99]
    why = f"under {ENOUGH_FOR_P99}, it is close to the slowest one"
    return [f"too few requests for a P99 in {', '.join(few)}: {why}"] if few else []


def _groups(run: Run) -> dict[str, Group]:
    """Those with the most tokens first."""
    order = np.argsort(run.rows["group"], kind="stable")
    keys = run.rows["group"][order]
    groups = {}
    for key, usage in sorted(
        run.usage.items(), key=lambda item: -item[1].prompt_tokens - item[1].output_tokens
    ):
        own = order[np.searchsorted(keys, key) : np.searchsorted(keys, key, side="right")]
        figures = figures_of(replace(run, rows=run.rows[own], gaps={}))
        figures.itl_s = Spread()  # gaps are tallied by tier alone
        groups[run.names[key]] = Group(**msgspec.structs.asdict(figures), usage=usage)
    return groups


def build_report(run: Run, by: str | None = None) -> Report:
    """`by` is what the run was loaded with."""
    tiers = {name: figures_of(part) for name, part in by_tier(run).items()}
    total = figures_of(run)
    warnings = list(run.warnings)
    if not total.completed:
        warnings.append("no request completed")
    warnings += few_for_p99({name: tier.timed for name, tier in tiers.items()})
    if not run.detailed:
        warnings.append(
            "without --save-detailed a bench result has no goodput, "
            "and each latency over all tiers is the worst tier's"
        )
    groups = _groups(run)
    if by and list(groups) == [""]:
        option = "--label" if by.startswith("label:") else "--tenant"
        warnings.append(f"no request has a {by}: `everytoken serve {option}` records it")
    return Report(
        run=run.name,
        dates=run.dates,
        selection=run.selection,
        by=by,
        groups=groups,
        causes=dict(run.causes.most_common(_CAUSES)),
        exact=run.detailed or len(run.batches) == 1,
        source=run.source,
        models=run.models,
        skipped=run.skipped,
        slo_ttft_s=run.slo.ttft_s,
        slo_tpot_s=run.slo.tpot_s,
        tiers=tiers,
        total=total,
        warnings=warnings,
    )
