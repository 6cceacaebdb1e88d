"""The tables of a report, for the terminal and the HTML page alike."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from everytoken.meter.formulas import UNKNOWN
from everytoken.report.figures import Figures
from everytoken.report.result import Report
from everytoken.store.accuracy import AccuracyResult
from everytoken.units import MISSING, number, seconds, share

Tone = Literal["", "good", "bad", "quiet", "warn", "key"]

LATENCIES = {
    "ttft_s": "TTFT",
    "first_answer_s": "First answer",
    "tpot_s": "TPOT",
    "itl_s": "ITL",
    "duration_s": "Duration",
}
TONES: dict[str | None, Tone] = {"pass": "good", "better": "good", "fail": "bad", "worse": "bad"}
STAND_IN = "*"


class Cell(NamedTuple):
    text: str
    tone: Tone = ""


@dataclass
class Table:
    title: str
    headers: list[str]
    left: tuple[int, ...] = (0,)  # the columns of words; the rest hold numbers
    note: str = ""
    rows: list[list[Cell]] = field(default_factory=list)

    def add(self, *cells: str | Cell) -> None:
        self.rows.append([Cell(cell) if isinstance(cell, str) else cell for cell in cells])


def _tiers(report: Report) -> dict[str, Figures]:
    return {**report.tiers, "all": report.total} if len(report.tiers) > 1 else report.tiers


def slo_note(report: Report) -> str:
    limits = {"TTFT": report.slo_ttft_s, "TPOT": report.slo_tpot_s}
    named = [f"{name} within {seconds(limit)}" for name, limit in limits.items() if limit]
    if not named:
        return "Without --slo-ttft or --slo-tpot, only a failure misses goodput."
    note = f"Goodput counts requests with {' and '.join(named)}."
    if report.total.completed > (report.total.ttft_s.count or 0):
        note += " An unstreamed one may take the TTFT limit, plus TPOT's for each further token"
        note += "." if all(limits.values()) else ", so it needs both."
    return note


def throughput_table(report: Report) -> Table:
    headers = ["Tier", "Requests", "Prompt", "Output", "Tokens/s", "Req/s", "Goodput/s", "Met"]
    note = f"Prompt and Output are mean tokens. {slo_note(report)}"
    unjudged = report.total.goodput.unjudged if report.total.goodput else 0
    if unjudged:
        headers.append("Not judged")
        note += (
            f" Goodput and Met leave out {unjudged:,} request(s) that were cancelled in time, "
            "were refused as the client's mistake, or lack a limit or a count of their tokens."
        )
    table = Table("Throughput", headers, note=note)
    for name, tier in _tiers(report).items():
        means = (
            f"{tokens / tier.completed:,.0f}" if tokens and tier.completed else MISSING
            for tokens in (tier.prompt_tokens, tier.output_tokens)
        )
        good = [Cell(MISSING), Cell(MISSING)]
        if tier.goodput and (judged := tier.goodput.met + tier.goodput.missed):
            met = Cell(share(tier.goodput.met / judged), "bad" if tier.goodput.missed else "")
            good = [Cell(number(tier.goodput.requests_per_s)), met]
        if unjudged and tier.goodput:
            good.append(Cell(f"{tier.goodput.unjudged:,}"))
        rates = number(tier.tokens_per_s), number(tier.requests_per_s)
        table.add(name, f"{tier.requests:,}", *means, *rates, *good)
    return table


def outcome_table(report: Report) -> Table:
    outcomes = list(dict.fromkeys(["ok", *report.total.outcomes]))
    table = Table("Outcomes", ["Tier", *outcomes, "Completed"])
    for name, tier in _tiers(report).items():
        counts = (f"{tier.outcomes.get(outcome, 0):,}" for outcome in outcomes)
        table.add(name, *counts, Cell(share(tier.completion), "bad" if tier.completion < 1 else ""))
    if (lost := report.tiers.get(UNKNOWN)) and lost.completion < 1 and len(report.tiers) > 1:
        table.note = (
            "A refused request has no prompt length, so it is under `unknown`, and lowers no "
            "other tier's rate."
        )
    return table


def cause_table(causes: Mapping[str, int], title: str = "Why requests failed") -> Table:
    table = Table(title, ["Cause", "Requests"])
    for cause, count in causes.items():
        table.add(cause, f"{count:,}")
    return table


def latency_table(report: Report) -> Table:
    table = Table("Latency", ["", "Tier", "Mean", "P50", "P90", "P95", "P99", "Max"], left=(0, 1))
    for key, label in LATENCIES.items():
        spreads = {name: getattr(tier, key) for name, tier in _tiers(report).items()}
        if key == "first_answer_s" and report.total.first_answer_s == report.total.ttft_s:
            continue
        if sum(spread.p50 is not None for spread in spreads.values()) == 2:
            spreads.pop("all", None)  # it would repeat the one tier that has samples
        for name, spread in spreads.items():
            figures = (spread.mean, spread.p50, spread.p90, spread.p95, spread.p99, spread.max)
            if any(figure is not None for figure in figures):
                mark = STAND_IN * (not report.exact and (name == "all" or len(spreads) == 1))
                table.add(label, name + mark, *map(seconds, figures))
                label = ""
    if not report.exact:
        table.note = f"{STAND_IN} A stand-in: the worst of the results' own figures."
    return table


def task_table(result: AccuracyResult) -> Table:
    headers = ["Task", "Metric", "Score", "Answered", "Failed", "Cut off", "Prompt tokens"]
    table = Table(f"Accuracy of {result.model or 'the saved predictions'}", headers, left=(0, 1))
    for name, task in result.tasks.items():
        table.add(
            name,
            task.metric,
            MISSING if task.score is None else f"{task.score:.2f}",
            str(task.answered),
            Cell(str(task.failed), "bad" if task.failed else ""),
            str(task.cut_off),
            f"{task.mean_prompt_tokens:,.0f}" if task.mean_prompt_tokens else MISSING,
        )
    if (perplexity := result.perplexity) and perplexity.value is not None:
        table.note = f"Perplexity {perplexity.value:.4f}, over {perplexity.tokens:,} tokens."
    return table
