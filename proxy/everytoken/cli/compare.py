"""`everytoken compare`"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from everytoken.cli.selecting import AsJson, Html, Since, Skip, Tenants, TokenizerSource, Until
from everytoken.errors import UserError, printable
from everytoken.gate.compare import Measured, compare, compare_accuracy_alone
from everytoken.gate.gate import SERVICE, load_gate
from everytoken.gate.matching import match
from everytoken.gate.outputs import LISTED
from everytoken.gate.verdict import EXIT_CODES
from everytoken.render.html import write_page
from everytoken.render.terminal import print_json
from everytoken.render.verdict_page import comparison_page
from everytoken.render.verdict_terminal import print_comparison
from everytoken.selection import select
from everytoken.store.accuracy import find_accuracy, is_accuracy_file, load_accuracy
from everytoken.store.load import load_run
from everytoken.store.run import TIER_RANGES
from everytoken.tokenizer import open_tokenizer

_LISTED_ON_A_PAGE = 500


def command(
    baseline: Annotated[
        Path, typer.Argument(help="A file or a folder of traces, or of `vllm bench serve` results.")
    ],
    candidate: Annotated[Path, typer.Argument(help="The run to judge, in either form.")],
    gate: Annotated[
        str | None,
        typer.Option(
            metavar="service|contest|FILE",
            help="The limits. Default: service.",
        ),
    ] = None,
    since: Since = None,
    until: Until = None,
    tenants: Tenants = None,
    skip: Skip = 0,
    accuracy: Annotated[
        tuple[Path, Path] | None,
        typer.Option(
            metavar="BASELINE CANDIDATE",
            help="Two results of `everytoken accuracy`. By default, those in the runs' folders.",
        ),
    ] = None,
    tokenizer: TokenizerSource = None,
    answers: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="How many changed answers to show.")
    ] = None,
    as_json: AsJson = False,
    html: Html = None,
) -> int:
    """Judge a candidate against a baseline.

    Exits with 0 if it passes, 1 if it fails, and 2 if the evidence is too little.
    --since, --until and --tenant choose from the baseline.
    Given two accuracy.json files in place of runs, it judges accuracy alone.
    """
    rules = load_gate(gate or SERVICE)
    selection = select(since=since, until=until, tenants=tenants)
    inputs = [baseline, candidate, *(accuracy or ()), *map(Path, filter(None, (gate, tokenizer)))]
    runs = None
    if is_accuracy_file(baseline) or is_accuracy_file(candidate):
        if selection:
            raise UserError("--since, --until and --tenant need traces, not accuracy results")
        results = Measured(baseline=load_accuracy(baseline), candidate=load_accuracy(candidate))
        result = compare_accuracy_alone(results, rules, names=(str(baseline), str(candidate)))
    else:
        decode = open_tokenizer(tokenizer).decode if tokenizer else None
        before, after = accuracy or (find_accuracy(baseline), find_accuracy(candidate))
        measured = None
        if before and after:
            measured = Measured(baseline=load_accuracy(before), candidate=load_accuracy(after))
        tiers = rules.named_ranges or TIER_RANGES
        new = load_run(candidate, skip=skip, tiers=tiers)
        old = load_run(baseline, skip=skip, tiers=tiers, selection=selection)
        inputs += old.files + new.files
        runs = match(baseline=old, candidate=new)
        del old, new  # `runs` has copies
        listed = answers if answers is not None else _LISTED_ON_A_PAGE if html else LISTED
        result = compare(runs, rules, measured, decode=decode, listed=listed)
        if not measured and (before or after):
            result.warnings.append(f"accuracy is not judged: only {before or after} was found")
    result.chosen_because = None if gate else "no other was named"
    if html:
        write_page(html, comparison_page(result, rules, runs), inputs=inputs)
    if as_json:
        print_json(result)
    else:
        print_comparison(result, answers=answers)
    if result.verdict == "unknown":
        sys.stdout.flush()
        print(f"everytoken: too little evidence: {printable(result.reasons[0])}", file=sys.stderr)
    return EXIT_CODES[result.verdict]
