"""A replay's summary and a search's result, for the terminal and as a page."""

import numpy as np

from everytoken import units
from everytoken.drive.replay.capacity import Capacity
from everytoken.drive.replay.summary import Figure, Summary
from everytoken.render import html, plots, terminal
from everytoken.render.tables import Cell, Table

_MISSES = {"failed": "failed", "ttft": "TTFT", "tpot": "TPOT", "duration": "whole answer"}


def _fidelity_table(summary: Summary) -> Table:
    fidelity = summary.fidelity
    table = Table("Fidelity", ["", "Recorded", "Replayed", "Change"])
    rows: list[tuple[str, Figure]] = [
        ("Prompt tokens", fidelity.prompt_tokens),
        ("Answer tokens", fidelity.output_tokens),
        ("Cached tokens", fidelity.cached_tokens),
        ("Concurrency", fidelity.concurrency),
        ("TTFT P50", fidelity.ttft_p50_s),
    ]
    for name, figure in rows:
        show = units.seconds if figure is fidelity.ttft_p50_s else units.number
        table.add(name, show(figure.recorded), show(figure.replayed), units.change(figure.change))
    table.note = (
        f"Tokens and concurrency are means. Of {fidelity.requests:,} requests that were ok both "
        f"times, {fidelity.same_prompt_length:,} kept their prompt's length and "
        f"{fidelity.same_output_length:,} their answer's."
    )
    return table


def print_summary(summary: Summary) -> None:
    page = terminal.Page()
    outcomes = ", ".join(f"{count:,} {name}" for name, count in summary.outcomes.items())
    page.say(
        f"{summary.recording} at {summary.url}: sent {summary.sent:,} of {summary.requests:,} "
        f"requests" + (f" in {units.seconds(summary.duration_s)}; {outcomes}" if outcomes else "")
    )
    if summary.late_p99_s is not None:
        page.say(f"Sends were {units.seconds(summary.late_p99_s)} late at P99.")
    page.line()
    if summary.fidelity.requests:
        page.table(_fidelity_table(summary))
    for note in summary.notes:
        page.say(f"note: {note}")
    page.warnings(summary.warnings)


def _slo(capacity: Capacity) -> str:
    limits = (("TTFT", capacity.slo_ttft_s), ("TPOT", capacity.slo_tpot_s))
    within = " and ".join(f"{name} {units.seconds(limit)}" for name, limit in limits if limit)
    judged = "the requests that could be judged" if capacity.unjudged else "requests"
    return f"{capacity.slo_share * 100:g}% of {judged} within {within}"


def sentence(capacity: Capacity) -> str:
    slo = f"The SLO ({_slo(capacity)})"
    if capacity.speed is None:
        cause = "before the interruption" if capacity.limit == "interrupted" else "that was tried"
        return f"{slo} held at no speed {cause}."
    rate, speed = units.number(capacity.requests_per_s), f"speed {capacity.speed:g}"
    load = f"{rate} requests/s, at {speed}"
    if capacity.headroom is not None:
        recorded = units.number(capacity.recorded_requests_per_s)
        load = (
            f"{capacity.headroom:.3g} times the recorded load: "
            f"{rate} requests/s against {recorded}, at {speed}"
        )
    if capacity.limit == "slo":
        return f"{slo} holds {'only ' * ((capacity.headroom or 1) < 1)}up to {load}."
    cause = {
        "recording": "this recording gives no more load: its sessions wait for their answers, "
        "or it is too short",
        "replayer": "the replayer could not send faster",
    }.get(capacity.limit, "the search was interrupted")
    return f"{slo} still holds at {load}. The engine may take more, but {cause}."


def _trial_table(capacity: Capacity) -> Table:
    headers = ["Speed", "Load req/s", "Times recorded", "Goodput req/s", "Met", "SLO", "Missed"]
    table = Table("Trials", headers, left=(5, 6))
    table.note = f"Replayed: {capacity.selection or 'the whole recording'}."
    for trial in capacity.trials:
        verdict = Cell("holds", "good") if trial.holds else Cell("fails", "bad")
        table.add(
            f"{trial.speed:g}",
            units.number(trial.requests_per_s),
            units.number(trial.headroom),
            units.number(trial.goodput_per_s),
            f"{trial.met:.1%}",
            verdict,
            ", ".join(f"{n:,} {_MISSES[limit]}" for limit, n in trial.missed.items()),
        )
    return table


def print_capacity(capacity: Capacity) -> None:
    page = terminal.Page()
    page.say(sentence(capacity))
    page.line()
    page.table(_trial_table(capacity))
    for note in capacity.notes:
        page.say(f"note: {note}")
    page.warnings(capacity.warnings)


def capacity_page(capacity: Capacity) -> bytes:
    trials = sorted(capacity.trials, key=lambda trial: trial.requests_per_s)
    loads = np.array([trial.requests_per_s for trial in trials])
    goodputs = np.array([trial.goodput_per_s for trial in trials])
    plot = plots.rates(
        "Goodput against load",
        "requests sent per second",
        [
            plots.Series("if all met the SLO", "baseline", loads, loads),
            plots.Series("goodput", "candidate", loads, goodputs),
            plots.Series("a trial", "ink", loads, goodputs, dots=True),
        ],
        limit=capacity.requests_per_s if capacity.limit == "slo" else None,
    )
    return html.render(
        "capacity.html",
        capacity=capacity,
        sentence=sentence(capacity),
        trials=_trial_table(capacity),
        plots=[plot] if plot else [],
    )
