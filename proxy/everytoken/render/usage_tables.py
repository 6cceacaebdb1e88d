"""A report's tables of usage, of groups and of engines."""

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import PurePath

from everytoken.errors import printable
from everytoken.render.tables import Cell, Table
from everytoken.report.groups import Group
from everytoken.report.result import Report
from everytoken.store.usage import Usage
from everytoken.units import MISSING, number, seconds, share

_MOST_GROUPS, _MOST_PERIODS = 50, 750  # which is a month of hours


def coverage(report: Report) -> str | None:
    """What the figures cover, if that is not all of the chosen requests."""
    if not report.untraced:
        return None
    gone = f"The traces of {report.untraced:,} request(s) are gone"
    if not report.dates:
        return f"{gone}, so usage is all that is known."
    return (
        f"{gone}. Usage counts them, from hourly totals. Every other figure covers only the "
        f"{report.total.requests:,} traced request(s), from {' to '.join(report.dates)}."
    )


def _is_of_all_time(group: Group) -> bool:
    return not group.names.keys() & {"hour", "day"}


def _usage_note(report: Report, usage: Usage) -> str:
    note = "Every request counts here, however it ended, and embeddings too."
    if not report.usage_is_whole:
        note = "This may not be the period's exact usage: the warnings say why."
        groups = report.groups.values()
        if groups and all(each.usage_is_whole and _is_of_all_time(each) for each in groups):
            note = "Each tenant's usage is whole. The sum lacks the tenants that were erased."
    if usage.uncounted:
        note += " Uncounted requests were served without a whole count of their tokens."
    if usage.cache_unknown:
        note += f" The engine did not tell the cached tokens of {usage.cache_unknown:,} request(s)."
    if usage.engine_s:
        note += " Engine time is their share of the engine's steps."
        note += " Untimed requests are missing from it." * bool(usage.untimed)
        if report.untimed_s:
            note += f" They had {seconds(report.untimed_s)}, with any that have no trace here."
        if report.bypassed_s:
            note += f" Traffic that bypassed the proxy had another {seconds(report.bypassed_s)}."
    return note


def _cached(usage: Usage) -> str:
    if not usage.cache_unknown:
        return f"{usage.cached_tokens:,}"
    is_any_known = usage.cached_tokens or (usage.engine_s and usage.cache_unknown < usage.requests)
    return f"{usage.cached_tokens:,}+" if is_any_known else "unknown"


def _usage_cells(usage: Usage, *, of_all: Usage, unbilled_s: float) -> dict[str, str]:
    cells = {
        "Requests": f"{usage.requests:,}",
        "Prompt tokens": f"{usage.prompt_tokens:,}",
        "Cached": _cached(usage),
        "Output tokens": f"{usage.output_tokens:,}",
        "Uncounted": f"{usage.uncounted:,}",
    }
    if of_all.engine_s:
        is_known = usage.engine_s or not usage.untimed
        cells["Engine time"] = seconds(usage.engine_s) if is_known else MISSING
        part = round(usage.engine_s / (of_all.engine_s + unbilled_s), 9)
        cells["Share"] = share(part) if is_known else MISSING
        if of_all.untimed:
            cells["Untimed"] = f"{usage.untimed:,}"
    return cells


def shown_name(name: str) -> str:
    """A client's name steers no display, and passes for none of ours, which are in brackets."""
    return repr(name) if name.lstrip().startswith("(") else printable(name) or "(none)"


def _labels(group: Group) -> list[Cell]:
    return [Cell(shown_name(name), "" if name else "quiet") for name in group.names.values()]


def _service_table(keys: list[str], groups: Iterable[Group], *, is_partial: bool) -> Table:
    headers = [*keys, *["Traced"] * is_partial, "Completed", "Met"]
    headers += ["TTFT P50", "TTFT P99", "TPOT P50", "TPOT P99", "Duration P99"]
    table = Table(f"Latency by {' and '.join(keys)}", headers, left=tuple(range(len(keys))))
    if is_partial:
        table.note = "Each row covers only its traced requests, and a group with none has no row."
    for group in groups:
        if not (group.requests and group.goodput):
            continue
        judged = group.goodput.met + group.goodput.missed
        met = share(group.goodput.met / judged) if judged else MISSING
        ttft, tpot = group.ttft_s, group.tpot_s
        table.add(
            *_labels(group),
            *[f"{group.requests:,} of {group.requests + group.untraced:,}"] * is_partial,
            Cell(share(group.completion), "bad" if group.completion < 1 else ""),
            Cell(met, "bad" if group.goodput.missed else ""),
            *map(seconds, (ttft.p50, ttft.p99, tpot.p50, tpot.p99, group.duration_s.p99)),
        )
    return table


def usage_tables(report: Report, groups: Mapping[str, Group]) -> list[Table]:
    """The rows of usage always add up to the whole. Bench results have none."""
    if not (whole := report.usage):
        return []
    cells = partial(_usage_cells, of_all=whole, unbilled_s=report.bypassed_s + report.untimed_s)
    note, of_all = _usage_note(report, whole), cells(whole)
    if not groups:
        if report.tenants > 1:
            note += f" --by tenant gives each of the {report.tenants:,} tenants."
        table = Table("Usage", ["", *of_all], note=note)
        table.add("all", *of_all.values())
        return [table]
    ordered = list(groups.values())
    keys = [key.removeprefix("label:") for key in ordered[0].names]
    most = _MOST_GROUPS if _is_of_all_time(ordered[0]) else _MOST_PERIODS
    shown, others, rest = ordered[:most], ordered[most:], Usage()
    title, blank = f"Usage by {' and '.join(keys)}", [""] * (len(keys) - 1)
    is_mixed = len({group.usage_is_whole for group in ordered}) > 1

    def verdict(is_whole: bool | None) -> list[Cell]:
        return [Cell("yes") if is_whole else Cell("no", "bad")] * is_mixed

    headers = [*keys, *of_all, *["Whole"] * is_mixed]
    table = Table(title, headers, left=tuple(range(len(keys))), note=note)
    for group in shown:
        table.add(*_labels(group), *cells(group.usage).values(), *verdict(group.usage_is_whole))
    service = _service_table(keys, shown, is_partial=report.untraced > 0)
    if others:
        for group in others:
            rest.merge(group.usage)
        label = Cell(f"({len(others):,} more)", "quiet")
        are_whole = all(group.usage_is_whole for group in others)
        table.add(label, *blank, *cells(rest).values(), *verdict(are_whole))
        options = " ".join(f"--by {key}" for key in ordered[0].names)
        for each in (table, service):
            each.note += f" These are {most} of {len(ordered):,}: {options} --json has all."
    if ordered[1:]:
        table.add(Cell("(all)", "quiet"), *blank, *of_all.values(), *verdict(report.usage_is_whole))
    return [table, service]


def engine_table(report: Report) -> Table:
    headers = ["Folder", "Instance", "Rank", "Observed", "Busy", "Batch", "Peak", "Cache", "Peak"]
    note = (
        "Of all tenants, from each engine's first step to its last. Batch and Cache are means "
        "while it was busy. An engine batches, so a busy one has room until requests queue."
    )
    table = Table("Engines", [*headers, "Queued", "Mostly for"], left=(0, 1, 10), note=note)
    for engine in report.engines:
        queued = round(sum(engine.queued_s.values()) / engine.observed_s, 5)
        table.add(
            PurePath(engine.folder).name or engine.folder,
            engine.instance or MISSING,
            str(engine.rank),
            seconds(engine.observed_s),
            share(round(engine.busy_s / engine.observed_s, 5)),
            number(engine.batch_mean),
            f"{engine.batch_max:,} of {engine.places:,}",
            share(engine.cache_mean),
            share(engine.cache_max),
            share(queued),
            max(engine.queued_s, key=engine.queued_s.__getitem__, default=""),
        )
    return table
