"""The tables of a report and of a verdict, for the terminal and the HTML page alike."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from rich.cells import cell_len, set_cell_size

from everytoken.judge.accuracy.result import AccuracyResult
from everytoken.judge.accuracy.verdict import AccuracyVerdict
from everytoken.judge.bootstrap import Change
from everytoken.judge.compare import Comparison
from everytoken.judge.outputs import Outputs
from everytoken.judge.render import units
from everytoken.judge.render.units import MISSING, number, seconds
from everytoken.judge.report import Figures, Report

Tone = Literal["", "good", "bad", "quiet"]

LATENCIES = {
    "ttft_s": "TTFT",
    "first_answer_s": "First answer",
    "tpot_s": "TPOT",
    "itl_s": "ITL",
    "duration_s": "Duration",
}
CHANGES = {
    "tokens_per_s": "Tokens/s",
    "ttft_p50_s": "TTFT P50",
    "ttft_p99_s": "TTFT P99",
    "tpot_p50_s": "TPOT P50",
    "tpot_p99_s": "TPOT P99",
}
TONES: dict[str | None, Tone] = {"pass": "good", "better": "good", "fail": "bad", "worse": "bad"}
_EXCERPT_COLUMNS = 24  # a Chinese character takes two


class Cell(NamedTuple):
    text: str
    tone: Tone = ""


class Headline(NamedTuple):
    """The one figure that stands beside a verdict."""

    name: str
    figure: str
    details: list[str]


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
    return f"Goodput counts requests with {' and '.join(named)}."


def throughput_table(report: Report) -> Table:
    headers = ["Tier", "Requests", "Prompt", "Output", "Tokens/s", "Req/s", "Goodput/s", "Met"]
    note = f"Prompt and Output are mean tokens. {slo_note(report)}"
    table = Table("Throughput", headers, note=note)
    for name, tier in _tiers(report).items():
        means = (
            f"{tokens / tier.completed:,.0f}" if tokens and tier.completed else MISSING
            for tokens in (tier.prompt_tokens, tier.output_tokens)
        )
        good = [Cell(MISSING), Cell(MISSING)]
        if tier.goodput and (judged := tier.goodput.met + tier.goodput.missed):
            share = Cell(f"{tier.goodput.met / judged:.1%}", "bad" if tier.goodput.missed else "")
            good = [Cell(number(tier.goodput.requests_per_s)), share]
        rates = number(tier.tokens_per_s), number(tier.requests_per_s)
        table.add(name, f"{tier.requests:,}", *means, *rates, *good)
    return table


def outcome_table(report: Report) -> Table:
    outcomes = list(dict.fromkeys(["ok", *report.total.outcomes]))
    table = Table("Outcomes", ["Tier", *outcomes, "Completed"])
    for name, tier in _tiers(report).items():
        counts = (f"{tier.outcomes.get(outcome, 0):,}" for outcome in outcomes)
        table.add(
            name, *counts, Cell(f"{tier.completion:.1%}", "bad" if tier.completion < 1 else "")
        )
    return table


def latency_table(report: Report) -> Table:
    table = Table("Latency", ["", "Tier", "Mean", "P50", "P90", "P95", "P99", "Max"], left=(0, 1))
    for key, label in LATENCIES.items():
        spreads = {name: getattr(tier, key) for name, tier in _tiers(report).items()}
        if key == "first_answer_s" and report.total.first_answer_s == report.total.ttft_s:
            continue
        for name, spread in spreads.items():
            figures = (spread.mean, spread.p50, spread.p90, spread.p95, spread.p99, spread.max)
            if any(figure is not None for figure in figures):
                table.add(label, name, *map(seconds, figures))
                label = ""
    return table


def _verdict_cell(verdict: str | None) -> Cell:
    return Cell(verdict or MISSING, TONES.get(verdict, "quiet"))


def sla_table(comparison: Comparison) -> Table:
    headers = ["Tier", "Verdict", "Completed", "TTFT P99", "Limit", "Score", "Weight"]
    table = Table("SLA", headers, left=(0, 1))
    for name, tier in comparison.tiers.items():
        table.add(
            name,
            _verdict_cell(tier.verdict),
            f"{tier.candidate.completed:,} of {tier.candidate.requests:,}",
            seconds(tier.changes["ttft_p99_s"].candidate),
            seconds(tier.ttft_p99_limit_s),
            f"{tier.score:.2f}",
            f"{tier.weight:.4g}",
        )
    if (tpot := comparison.tpot) and tpot.limit_s:
        table.note = (
            f"TPOT P99 over all tiers: {seconds(tpot.p99_s.candidate)}, against the baseline's "
            f"{seconds(tpot.p99_s.baseline)} and a limit of {seconds(tpot.limit_s)}."
        )
    return table


def finding_cell(change: Change) -> Cell:
    if change.finding == "unknown":
        return Cell("too few" if change.interval else MISSING, "quiet")
    return Cell(change.finding, TONES.get(change.finding, "quiet"))


def shown_changes(comparison: Comparison) -> list[tuple[str, str, Change]]:
    """Each change that has a figure on either side, with its tier and its key."""
    return [
        (name, key, change)
        for name, tier in comparison.tiers.items()
        for key, change in tier.changes.items()
        if change.baseline or change.candidate
    ]


def change_table(comparison: Comparison) -> Table:
    headers = ["Tier", "", "Baseline", "Candidate", "Change", "95% interval", ""]
    table = Table("Changes", headers, left=(0, 1, 6))
    previous = None
    for name, key, change in shown_changes(comparison):
        show = number if key == "tokens_per_s" else seconds
        figures = show(change.baseline), show(change.candidate)
        moved = units.change(change.change), units.interval(change.interval)
        tier, previous = "" if name == previous else name, name
        table.add(tier, CHANGES[key], *figures, *moved, finding_cell(change))
    return table


def coefficient_table(accuracy: AccuracyVerdict) -> Table:
    headers = ["Task", "Samples", "Baseline", "Candidate", "Change", "Coefficient"]
    table = Table("Accuracy", headers)
    for name, task in accuracy.tasks.items():
        scores = (MISSING if s is None else f"{s:.2f}" for s in (task.baseline, task.candidate))
        moved = MISSING if task.drop is None else f"{0.0 - task.drop:+.2%}"
        coefficient = Cell(f"{task.coefficient:.2f}", "bad" if task.coefficient < 1 else "")
        table.add(name, str(task.samples), *scores, moved, coefficient)
    if perplexity := accuracy.perplexity:
        values = f"{perplexity.baseline:.3f}", f"{perplexity.candidate:.3f}"
        table.add("perplexity", MISSING, *values, f"{perplexity.change:+.2%}", MISSING)
        if perplexity.top1_agreement is not None:
            table.note = (
                f"The likeliest token agrees at {perplexity.top1_agreement:.2%} of positions."
            )
    return table


def _continuation(part: int | str | None) -> str:
    if isinstance(part, str):
        return repr(set_cell_size(part, min(cell_len(part), _EXCERPT_COLUMNS)))
    return "(ended)" if part is None else f"id {part}"


def output_table(outputs: Outputs, most: int) -> Table:
    title = f"Outputs: {outputs.changed:,} of {outputs.paired:,} paired prompts changed"
    headers = ["Candidate's request", f"Same {outputs.unit}s", "Then baseline", "Then candidate"]
    table = Table(title, headers, left=(0, 2, 3))
    for difference in outputs.differences[:most]:
        parts = map(_continuation, (difference.baseline, difference.candidate))
        choice = f", choice {difference.choice}" if difference.choice else ""
        table.add(difference.candidate_request + choice, f"{difference.position:,}", *parts)
    if outputs.changed > len(table.rows):
        table.note = f"These are the {len(table.rows)} that part earliest. "
    if outputs.unsteady:
        table.note += (
            f"The baseline itself answered {outputs.unsteady:,} prompt(s) in several ways: "
            "is the temperature 0?"
        )
    return table


def headline(comparison: Comparison) -> Headline:
    accuracy = comparison.accuracy
    coefficient = accuracy.coefficient if accuracy else None
    if comparison.score is None:
        if coefficient is not None:
            return Headline("accuracy coefficient", f"{coefficient:.4f}", [])
        perplexity = accuracy.perplexity if accuracy else None
        return Headline("perplexity", f"{perplexity.change:+.2%}" if perplexity else MISSING, [])
    details = ["before accuracy"]
    if coefficient is not None:
        details = [f"{comparison.speed_score:.2f} for speed, times {coefficient:.4g} for accuracy"]
    if edges := comparison.score_interval:
        details.append(f"95% interval {edges[0]:.2f} to {edges[1]:.2f}")
    details.append(f"no change scores {comparison.parity_score:.4g}")
    return Headline("score", f"{comparison.score:.2f}", details)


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
