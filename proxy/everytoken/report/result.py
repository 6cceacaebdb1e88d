"""All that `report` says of a run. As JSON, `Report` is what `report --json` prints."""

from collections.abc import Sequence
from math import inf

import msgspec

from everytoken.errors import UserError
from everytoken.report.engines import Engine, engines_of
from everytoken.report.figures import Figures, few_for_p99, figures_of, tier_figures
from everytoken.report.groups import Group, doubts_of, groups_of, unproven_of
from everytoken.report.keys import Key, joined
from everytoken.selection import Selection
from everytoken.store.billing import BILLED
from everytoken.store.run import Run
from everytoken.store.usage import Usage

_CAUSES = 20


class Report(msgspec.Struct, kw_only=True):
    schema: int = 1
    run: str
    source: str
    models: list[str]
    dates: tuple[str, str] | None  # of the first traced request and the last
    selection: str | None
    skipped: int
    slo_ttft_s: float | None
    slo_tpot_s: float | None
    tiers: dict[str, Figures]
    total: Figures
    usage: Usage | None = None
    usage_is_whole: bool | None = None  # false if it may lack requests, or have others
    untraced: int = 0  # requests that are in `usage` alone, since their traces are gone
    bypassed_s: float = 0.0  # engine time that is in no usage; 0 if tenants were chosen
    untimed_s: float = 0.0  # and what is in none though it came through a proxy, if any is untimed
    tenants: int = 0
    by: str | None  # its keys, joined as a group's names are
    groups: dict[str, Group]
    engines: list[Engine]
    causes: dict[str, int]  # why requests failed
    exact: bool  # false if a summary's figures stand in for pooled ones
    warnings: list[str]


def build_report(run: Run, by: Sequence[Key], chosen: Selection) -> Report:
    """The run was loaded with `chosen`, and has the columns of `by` and the tenant's."""
    if by and run.billed is None:
        raise UserError(f"{run.name} holds bench results, and groups need traces: leave out --by")
    tiers, total, warnings = tier_figures(run), figures_of(run), list(run.warnings)
    if total.requests and not total.completed:
        warnings.append("no request completed")
    warnings += few_for_p99({name: tier.timed for name, tier in tiers.items()})
    if not run.detailed:
        warnings.append(
            "without --save-detailed a bench result has no goodput, "
            "and each latency over all tiers is the worst tier's"
        )
    warnings += [lost for lost in run.ledger.warnings("steps") if lost not in warnings]
    report = Report(
        run=run.name,
        source=run.source,
        models=run.models,
        dates=run.dates,
        selection=run.selection,
        skipped=run.skipped,
        slo_ttft_s=run.slo.ttft_s,
        slo_tpot_s=run.slo.tpot_s,
        tiers=tiers,
        total=total,
        by=joined([key.name for key in by]) or None,
        groups=groups_of(run, by),
        engines=engines_of(run, chosen, warnings=warnings),
        causes=dict(run.causes.most_common(_CAUSES)),
        exact=run.detailed or len(run.summaries) == 1,
        warnings=warnings,
    )
    if (billed := run.billed) is not None:
        report.usage = Usage(*billed.select(*BILLED.columns).sum().row(0))
        if not chosen.tenants:
            report.bypassed_s = sum((engine.bypassed_s for engine in report.engines), 0.0)
        if report.usage.untimed and not chosen.tenants:
            proxied_s = sum(engine.proxied_s for engine in report.engines)
            report.untimed_s = round(max(0.0, proxied_s - report.usage.engine_s), 3)
        is_doubted = run.unproven or run.ledger.lost_between(-inf, inf)
        report.usage_is_whole = run.is_whole and not is_doubted
        of_groups = (
            each
            for group in report.groups.values()
            for each in unproven_of(run, by, group.names.values())
        )
        warnings += dict.fromkeys(each.why for each in (*run.unproven, *of_groups))
        report.untraced = int(billed["untraced"].sum())
        report.tenants = billed["tenant"].drop_nulls().n_unique()
        warnings += [doubt for key in by for doubt in doubts_of(billed, key)]
    return report
