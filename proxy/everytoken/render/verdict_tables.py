"""The tables of a verdict, for the terminal and the HTML page alike."""

import re
from typing import NamedTuple

from everytoken import units
from everytoken.gate.accuracy import AccuracyVerdict
from everytoken.gate.changes import Change
from everytoken.gate.outputs import Difference, Excerpt, Outputs
from everytoken.gate.service.behaviour import label_of
from everytoken.gate.verdict import Comparison, TierVerdict, Verdict
from everytoken.render.tables import TONES, Cell, Table
from everytoken.units import MISSING, number, seconds

CHANGES = {
    "tokens_per_s": "Tokens/s",
    "ttft_p50_s": "TTFT P50",
    "ttft_p99_s": "TTFT P99",
    "tpot_p50_s": "TPOT P50",
    "tpot_p99_s": "TPOT P99",
    "duration_p50_s": "Unstreamed P50",
    "duration_p99_s": "Unstreamed P99",
    "gap_p50_s": "Longest gap P50",
    "gap_p99_s": "Longest gap P99",
}
NOT_JUDGED = "Not judged"
_GROUPS_SHOWN, _BREACHES_SHOWN = 24, 20
_VAGUE = 3  # the ratio between an interval's ends
_STATUSES = {
    "fail": Cell("fail", "bad"),
    "unknown": Cell("in doubt", "warn"),
    "noise": Cell("may be noise", "quiet"),
}
_MARKS = "A figure with ! breaks its limit. One with ? is past it, but that could be noise."


class Headline(NamedTuple):
    """The one figure that stands beside a verdict."""

    name: str
    figure: str
    details: list[str]


def parts_of(comparison: Comparison) -> dict[str, TierVerdict]:
    """Each tier of each model, and then their sum if the gate judges one."""
    if not comparison.models:
        return comparison.tiers
    parts: dict[str, TierVerdict] = {}
    for name, model in comparison.models.items():
        prefix = f"{name}, " if len(comparison.models) > 1 else ""
        parts |= {prefix + tier: verdict for tier, verdict in model.tiers.items()}
        if len(model.tiers) > 1:
            parts[f"{prefix}all"] = model
    return parts


def _marked(text: str, key: str, part: TierVerdict) -> Cell:
    """The mark is a sign as well as a colour, for a log or a grey print."""
    if key in part.unsure:
        return Cell(f"{text} ?", "warn")
    return Cell(f"{text} !", "bad") if key in part.broken else Cell(text)


def _verdict_cell(verdict: Verdict) -> Cell:
    return Cell(verdict, TONES.get(verdict, "warn"))


def _more(count: int, noun: str) -> str:
    return f"--json has {count:,} more {noun}. " if count > 0 else ""


def group_table(comparison: Comparison) -> Table:
    """Those that do not pass come first."""
    groups = sorted(comparison.groups, key=lambda g: ("fail", "unknown", "pass").index(g.verdict))
    is_same = bool(comparison.coverage and comparison.coverage.is_same_traffic)
    counts = ["Sent", "Answered"] if is_same else ["Candidate", "Completed"]
    has_slo = any(group.within_slo for group in groups)
    headers = ["Group", "Verdict", "Baseline", *counts, "Compared", *["Within SLO"] * has_slo]
    table = Table("Coverage", headers, left=(0, 1))
    for group in groups[:_GROUPS_SHOWN]:
        reach, own = group.coverage, group.candidate
        numbers = (reach.sent, reach.answered) if is_same else (own.requests, own.completed)
        slo = group.within_slo
        shares = (
            [units.share(s) for s in (slo.baseline, slo.candidate) if s is not None] if slo else []
        )
        table.add(
            group.name,
            _verdict_cell(group.verdict),
            *(f"{count:,}" for count in (reach.requests, *numbers, reach.compared)),
            *[" to ".join(shares) or MISSING] * has_slo,
        )
    table.note = _more(len(groups) - _GROUPS_SHOWN, "groups")
    table.note += "These count requests, and a request is in several groups." * (len(groups) > 1)
    return table


def breach_table(comparison: Comparison) -> Table:
    """What is past a limit, and where. The doubts about a limit that is broken add nothing."""
    table = Table("Limits", ["Group", "", "", "Key"], left=(0, 1, 2, 3))
    broken = broken_keys(comparison)
    for group in comparison.groups:
        for one in group.breaches:
            if one.status == "fail" or one.key not in broken:
                table.add(group.name, _STATUSES[one.status], one.words, Cell(one.key, "key"))
    table.rows.sort(key=lambda row: ("bad", "warn", "quiet").index(row[1].tone))
    table.note = _more(len(table.rows) - _BREACHES_SHOWN, "of these")
    del table.rows[_BREACHES_SHOWN:]
    return table


def broken_keys(comparison: Comparison) -> list[str]:
    breaches = (breach for group in comparison.groups for breach in group.breaches)
    return sorted({breach.key for breach in breaches if breach.status == "fail"})


def beyond_the_verdict(comparison: Comparison) -> list[str]:
    if not (coverage := comparison.coverage):
        return []
    unsent = [f"{one.requests:,} request(s), which {one.why}" for one in coverage.not_sent]
    return unsent + coverage.not_judged


def sla_table(comparison: Comparison) -> Table:
    """Of a gate that scores its tiers."""
    headers = ["Tier", "Verdict", "Completed", "TTFT P99", "Limit", "TPOT P99", "Score", "Weight"]
    table = Table("SLA", headers, left=(0, 1))
    if comparison.score is None:
        return table
    tpot = comparison.tpot
    for name, part in comparison.tiers.items():
        ttft_s, limit_s = part.changes["ttft_p99_s"].candidate, part.ttft_p99_limit_s
        ttft, limit = seconds(ttft_s), seconds(limit_s)
        if ttft_s and limit_s and ttft_s > limit_s:
            ttft, limit = units.apart(ttft_s, limit_s)
        completed = f"{part.candidate.completed:,} of {part.candidate.requests:,}"
        table.add(
            name,
            _verdict_cell(part.verdict),
            _marked(completed, "completion", part),
            _marked(ttft, "ttft_p99_s", part),
            limit,
            _marked(seconds(part.changes["tpot_p99_s"].candidate), "tpot_p99_s", part),
            f"{part.score:.2f}",
            f"{part.weight:.4g}",
        )
    if tpot and tpot.limit_s and tpot.p99_s.candidate:
        figure, limit = units.apart(tpot.p99_s.candidate, tpot.limit_s)
        table.note = (
            f"TPOT P99 over all tiers: {figure}, against the baseline's "
            f"{seconds(tpot.p99_s.baseline)} and a limit of {limit}. "
        )
        if tpot.verdict == "fail":
            table.note += "That fails every tier. "
            for row in table.rows:
                if not any(cell.tone == "bad" for cell in row[2:]):
                    row[1] = Cell("fail, by TPOT over all tiers", "bad")
    if any(part.broken for part in comparison.tiers.values()):
        table.note += "A figure with ! breaks its limit."
    return table


def is_vague(change: Change) -> bool:
    """Whether its interval is so wide that its ends say nothing."""
    low, high = change.interval or (0, 0)
    return low < 0 < high and 1 + high > _VAGUE * (1 + low)


def finding_cell(change: Change) -> Cell:
    if change.finding == "unknown":
        return Cell("too few" if change.interval else MISSING, "quiet")
    return Cell(change.finding, TONES.get(change.finding, "quiet"))


def shown_changes(comparison: Comparison) -> list[tuple[str, str, Change]]:
    """Each change that has a figure on either side, with its tier and its key."""
    return [
        (name, key, change)
        for name, part in parts_of(comparison).items()
        for key, change in part.changes.items()
        if change.baseline or change.candidate
    ]


def change_table(comparison: Comparison) -> Table:
    headers = ["Tier", "", "Baseline", "Candidate", "Change", "95% interval", ""]
    table = Table("Changes", headers, left=(0, 1, 6))
    parts, previous = parts_of(comparison), None
    for name, key, change in shown_changes(comparison):
        show = number if key == "tokens_per_s" else seconds
        figures = show(change.baseline), _marked(show(change.candidate), key, parts[name])
        moved = units.change(change.change), units.interval(change.interval)
        if is_vague(change):
            moved = moved[0], "too wide to tell"
        tier, previous = "" if name == previous else name, name
        table.add(tier, CHANGES[key], *figures, *moved, finding_cell(change))
        if key == "tokens_per_s" and change.baseline and change.candidate and change.change is None:
            table.note = "No change is given for tokens/s where it is only the offered load. "
    if comparison.speed is None and all(c.change is None for *_, c in shown_changes(comparison)):
        table.note = "No change is given, since the runs' speeds cannot be compared. "
    if comparison.groups and any(cell.text[-1:] in "!?" for row in table.rows for cell in row[3:4]):
        table.note += _MARKS
    return table


def behaviour_table(comparison: Comparison) -> Table:
    """Each model's figures, and a tier's own where they break a limit."""
    table = Table("Behaviour", ["Tier", "", "Baseline", "Candidate"], left=(0, 1))
    models = (comparison.models or {}).values()
    tops = [model if len(model.tiers) > 1 else next(iter(model.tiers.values())) for model in models]
    for name, part in parts_of(comparison).items():
        is_top = any(part is top for top in tops)
        for key, trait in part.behaviour.items():
            if trait.baseline is not None and (is_top or key in part.broken):
                show = "{:,.0f}".format if key == "length" else units.share
                figures = show(trait.baseline), _marked(show(trait.candidate), key, part)
                table.add(name, label_of(key), *figures)
                name = ""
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


def excerpt_of(difference: Difference) -> Excerpt:
    """Without a tokenizer, the first ids that differ."""
    before, after = (
        "" if part is None else f"id {part}" for part in (difference.baseline, difference.candidate)
    )
    return difference.text or Excerpt(lead_in="", baseline=before, candidate=after)


def with_visible_space(text: str) -> str:
    """For the part of an answer that differs, which may be nothing but white space."""
    text = re.sub(r"^ +(?!\S)| +$", lambda spaces: "·" * len(spaces[0]), text)
    return text.replace("\t", "→").replace("\r", "␍").replace("\n", "↵\n")


def output_title(outputs: Outputs) -> str:
    title = f"Outputs: {outputs.changed:,} of {outputs.paired:,} paired prompts changed"
    if outputs.answers != outputs.paired:
        title += f", in {outputs.changed_answers:,} of {outputs.answers:,} answers"
    return title


def output_note(outputs: Outputs, *, shown: int, way_to_all: str) -> str:
    notes = []
    if outputs.changed > shown:
        notes.append(
            f"These are the {shown:,} that part earliest; {way_to_all}."
            if outputs.differences
            else "To show where they part takes token ids that differ, and --answers above 0."
        )
    if any(difference.text is None for difference in outputs.differences):
        notes.append("--tokenizer shows them as text.")
    if outputs.unsteady:
        notes.append(
            f"The baseline itself answered {outputs.unsteady:,} prompt(s) in several ways: "
            "is the temperature 0?"
        )
    return " ".join(notes)


def headline(comparison: Comparison) -> Headline | None:
    if comparison.models:
        return None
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
