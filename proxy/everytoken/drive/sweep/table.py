"""A ranking on the terminal."""

from everytoken import units
from everytoken.drive.sweep.ranking import Entry, Ranking
from everytoken.render.tables import TONES, Cell, Table
from everytoken.render.terminal import Page, _text
from everytoken.units import MISSING

RULES_NOTE = (
    "These rules are the contest's, and not faults. Without --profile bench, --no-rules or "
    "--gate service runs such variants."
)
_TONES = {**TONES, "dropped": "bad", "refused": "bad", "error": "bad", "identical": "quiet"}


def _throughput(entry: Entry, tier: str) -> str:
    if entry.comparison and tier in entry.comparison.tiers:
        return units.change(entry.comparison.tiers[tier].changes["tokens_per_s"].change)
    return units.number(entry.tokens_per_s.get(tier))


def _judgement(entry: Entry) -> dict[str, str]:
    """The columns that only some sweeps have."""
    cells = {}
    if comparison := entry.comparison:
        if comparison.accuracy and comparison.accuracy.coefficient is not None:
            cells["Accuracy"] = f"{comparison.accuracy.coefficient:.4f}"
        if comparison.accuracy and comparison.accuracy.perplexity:
            cells["Perplexity"] = f"{comparison.accuracy.perplexity.change:+.2%}"
        if outputs := comparison.outputs:
            cells["Outputs changed"] = f"{outputs.changed} of {outputs.paired}"
        if comparison.base == "service" and (speed := comparison.speed):
            cells["Speed"] = units.change(speed.change)
            cells["95% interval"] = units.interval(speed.interval)
    if entry.score is None and entry.longest_gap_s:
        cells["Longest gap"] = units.seconds(entry.longest_gap_s)
    if entry.score is not None:
        cells["Score"] = f"{entry.score:.2f}"
        if comparison and (edges := comparison.score_interval):
            cells["95% interval"] = f"{edges[0]:.2f} to {edges[1]:.2f}"
    return cells


def _table(ranking: Ranking) -> Table:
    judgements = [_judgement(entry) for entry in ranking.variants]
    possible = (
        "Longest gap",
        "Outputs changed",
        "Perplexity",
        "Accuracy",
        "Score",
        "Speed",
        "95% interval",
    )
    columns = [name for name in possible if any(name in cells for cells in judgements)]
    note = "Block is the size that vLLM used. Tiers show tokens/s, then the change from that."
    if ranking.drift is not None:
        note += f" Drift: {units.change(ranking.drift)}."
    headers = ["", "Variant", "Result", "Block", *ranking.tiers, *columns]
    table = Table(f"{ranking.model}, gate {ranking.gate}", headers, left=(1, 2), note=note)
    for entry, cells in zip(ranking.variants, judgements, strict=True):
        table.add(
            str(entry.rank or ""),
            entry.name,
            Cell(entry.status, _TONES.get(entry.status, "")),
            str((entry.configuration and entry.configuration.block_size) or MISSING),
            *(_throughput(entry, tier) for tier in ranking.tiers),
            *(cells.get(name, MISSING) for name in columns),
        )
    return table


def _conclusion(ranking: Ranking) -> str:
    first, *rest = ranking.variants
    if ranking.verdict == "fail":
        return "no variant passes the gate"
    if ranking.verdict == "unknown":
        return "too little evidence for any variant to pass: give it more requests"
    best = next(entry for entry in ranking.variants if entry.name == ranking.best)
    if best.is_gain:
        return f"{best.name} is the best variant, and its gain is more than noise"
    if best.status != "baseline":
        return f"{best.name} is the fastest variant within the gate, which the baseline is not"
    if first.comparison is None:
        is_alone = all(entry.rank is None for entry in rest)
        return "keep the baseline: " + (
            "every variant is the same"
            if is_alone
            else "it scores highest"
            if first.score
            else "it is the fastest"
        )
    speed = first.comparison.speed if first.score is None else None
    if (speed.interval if speed else first.comparison.score_interval) is None:
        return f"keep the baseline: too few requests to tell {first.name}'s lead from noise"
    return f"keep the baseline: {first.name}'s lead is within noise"


def print_ranking(ranking: Ranking) -> None:
    page = Page()
    page.table(_table(ranking))
    for entry in ranking.variants:
        for reason in entry.reasons:
            page.line(_text(f"{entry.name}:", "bold"), _text(reason))
    if any(entry.status == "refused" for entry in ranking.variants):
        page.say(RULES_NOTE, "dim")
    page.warnings(ranking.warnings)
    if ranking.warnings or any(entry.reasons for entry in ranking.variants):
        page.line()
    colour = {"pass": "green", "fail": "red", "unknown": "yellow"}[ranking.verdict]
    page.line(_text(ranking.verdict.upper(), f"bold {colour}"), _text(_conclusion(ranking)))
