"""`everytoken compare`"""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from everytoken.cli.report import AsJson, Html, RunPath, Skip
from everytoken.judge.accuracy.result import find_accuracy, is_accuracy_file, load_accuracy
from everytoken.judge.compare import compare, compare_accuracy_alone
from everytoken.judge.gate import CONTEST, load_gate
from everytoken.judge.render.html import comparison_page, write_page
from everytoken.judge.render.terminal import print_comparison, print_json
from everytoken.judge.runs.load import load_run

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command("compare")
def command(
    baseline: RunPath,
    candidate: Annotated[Path, typer.Argument(help="The run to judge, in either form.")],
    gate: Annotated[
        str, typer.Option(metavar="FILE", help="Limits, tiers and weights, in TOML.")
    ] = CONTEST,
    skip: Skip = 0,
    accuracy: Annotated[
        tuple[Path, Path] | None,
        typer.Option(
            metavar="BASELINE CANDIDATE",
            help="Two results of `everytoken accuracy`. By default, those in the runs' folders.",
        ),
    ] = None,
    as_json: AsJson = False,
    html: Html = None,
) -> None:
    """Judge a candidate against a baseline: exit with 0 if it passes, and 1 if it fails.

    Given two accuracy.json files in place of runs, it judges accuracy alone.
    """
    rules = load_gate(gate)
    runs = None
    if is_accuracy_file(baseline) or is_accuracy_file(candidate):
        names = str(baseline), str(candidate)
        result = compare_accuracy_alone(
            load_accuracy(baseline), load_accuracy(candidate), rules, names
        )
    else:
        before, after = accuracy or (find_accuracy(baseline), find_accuracy(candidate))
        measured = (load_accuracy(before), load_accuracy(after)) if before and after else None
        load = partial(load_run, skip=skip, tiers=rules.named_ranges)
        runs = load(baseline), load(candidate)
        result = compare(*runs, rules, measured)
        if not measured and (before or after):
            result.warnings.append(f"accuracy is not judged: only {before or after} was found")
    if html:
        write_page(html, comparison_page(result, rules, runs))
    (print_json if as_json else print_comparison)(result)
    if result.verdict == "fail":
        raise typer.Exit(1)
