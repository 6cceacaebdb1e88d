"""`everytoken sweep`"""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from everytoken.cli.selecting import AsJson, Since, Tenants, Until
from everytoken.drive.accuracy.plan import DEFAULT_LENGTH
from everytoken.drive.replay import check_recording
from everytoken.drive.sweep.plan import AccuracyCheck, Load, Plan, Recording, gate_with_tiers
from everytoken.drive.sweep.prompts import read_prompts
from everytoken.drive.sweep.run import sweep
from everytoken.drive.sweep.table import print_ranking
from everytoken.drive.sweep.variants import BASELINE, make_variants, read_variant
from everytoken.errors import UserError
from everytoken.gate.gate import CONTEST, SERVICE, ContestGate, load_gate
from everytoken.gate.verdict import EXIT_CODES
from everytoken.launch.display import display_for
from everytoken.relay.pacing import parse_weights
from everytoken.render.terminal import print_json
from everytoken.selection import select


def _variants(about: str, metavar: str) -> Any:
    return typer.Option(help=about, metavar=metavar, rich_help_panel="Variants")


def _load(about: str, metavar: str = "N", **limits: Any) -> Any:
    return typer.Option(help=about, metavar=metavar, rich_help_panel="Load", **limits)


def _accuracy(about: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=about, rich_help_panel="Accuracy", **more)


def command(
    engine: Annotated[
        list[str],
        typer.Argument(metavar="MODEL [-- VLLM FLAGS]", help="The flags apply to every variant."),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where results go. Resumes there.")],
    profile: Annotated[
        str | None, typer.Option(metavar="bench|dev", help="Flags to start MODEL with.")
    ] = None,
    gate: Annotated[
        str | None,
        typer.Option(
            metavar="service|contest|FILE",
            help="The limits and tiers. Default: service, or contest for --profile bench's tiers.",
        ),
    ] = None,
    rules: Annotated[
        bool | None,
        typer.Option(
            help="Refuse a variant that breaks the contest's rules, as `everytoken check` names "
            "them. Default: on, unless the gate is `service` or based on it."
        ),
    ] = None,
    control: Annotated[
        bool, typer.Option(help="Repeat the baseline's shortest tier at the end, to find drift.")
    ] = True,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="For an engine's start, and for a request.")
    ] = Plan.timeout_s,
    as_json: AsJson = False,
    block_size: Annotated[str, _variants("With no variant given: 16,32,64.", "N,N")] = "",
    kv_cache: Annotated[str, _variants("Such as auto,fp8,int8.", "TYPE,TYPE")] = "",
    kernels: Annotated[str, _variants("Such as auto,all,linear+fusions.", "SET,SET")] = "",
    max_gap: Annotated[str, _variants("Limits on gaps, such as 0.06,0.1.", "SECONDS,SECONDS")] = "",
    tenant_weight: Annotated[
        list[str] | None, _variants("A replayed tenant's share under --max-gap.", "NAME=WEIGHT")
    ] = None,
    variant: Annotated[
        list[str] | None, _variants("As 'NAME: VARIABLE=VALUE --flag'. Repeatable.", "TEXT")
    ] = None,
    baseline: Annotated[str, _variants("Variables and flags for the baseline alone.", "TEXT")] = "",
    prompts: Annotated[
        list[Path] | None, _load("JSON Lines with a `prompt`. Default: random ones.", "PATH")
    ] = None,
    replay: Annotated[
        Path | None, _load("Recorded traffic, in place of the benchmark's tiers.", "RUN")
    ] = None,
    since: Since = None,
    until: Until = None,
    tenants: Tenants = None,
    tier: Annotated[list[str] | None, _load("Run only this tier. Repeatable.", "NAME")] = None,
    requests: Annotated[int, _load("In each tier.", min=1)] = Load.requests,
    output_tokens: Annotated[int, _load("The most in an answer.", min=1)] = Load.output_tokens,
    concurrency: Annotated[
        int | None, _load("Requests at once. Default: 1, or a recording's times.", min=1, max=1024)
    ] = None,
    warmups: Annotated[int, _load("Before each tier, not counted.", min=0)] = Load.warmups,
    seed: Annotated[int, _load("Of random prompts.", min=0, max=2**31)] = Load.seed,
    accuracy: Annotated[bool, _accuracy("Run the accuracy tasks too.", "--accuracy")] = False,
    accuracy_data: Annotated[
        list[Path] | None, _accuracy("A LongBench or RULER file, or a folder.", metavar="PATH")
    ] = None,
    accuracy_samples: Annotated[int | None, _accuracy("Per task.", metavar="N", min=1)] = None,
    accuracy_length: Annotated[
        int, _accuracy("Of generated prompts and perplexity's windows.", metavar="TOKENS")
    ] = DEFAULT_LENGTH,
    perplexity: Annotated[
        Path | None, _accuracy("Compare perplexity on this text.", metavar="FILE")
    ] = None,
) -> int:
    """Benchmark variants of an engine, and rank them against the baseline.

    Exits with 0 if some variant passes the gate or all are the baseline, with 2 if the evidence
    is too little, and otherwise with 1.
    """
    if not 0 < timeout < float("inf"):
        raise UserError("--timeout must be a number of seconds above 0")
    has_tasks = bool(accuracy or accuracy_data or accuracy_samples)
    check = AccuracyCheck(
        data=accuracy_data or (),
        perplexity=perplexity,
        length=accuracy_length,
        samples=accuracy_samples,
        seed=seed,
        has_tasks=has_tasks,
    )
    selection = select(since=since, until=until, tenants=tenants)
    load = Load(
        requests=requests,
        output_tokens=output_tokens,
        concurrency=concurrency or Load.concurrency,
        warmups=warmups,
        seed=seed,
    )
    recording, weights = None, parse_weights(tenant_weight or ())
    if weights and not replay:
        raise UserError("--tenant-weight needs a recording's tenants: give --replay RUN")
    if replay:
        if prompts or tier or load != Load(concurrency=load.concurrency, seed=seed):
            raise UserError(
                "--replay is the whole load: it takes no --prompts, --tier, --requests, "
                "--output-tokens or --warmups"
            )
        check_recording(replay, concurrency=concurrency)
        recording = Recording(
            path=replay, selection=selection, concurrency=concurrency, weights=weights
        )
        limits = load_gate(gate or SERVICE)
    elif selection:
        raise UserError("--since, --until and --tenant choose from a recording: give --replay RUN")
    else:
        default = CONTEST if profile == "bench" else SERVICE
        limits = gate_with_tiers(gate or default, tier or (), has_prompts=bool(prompts))
    plan = Plan(
        model=engine[0],
        flags=engine[1:],
        profile=profile,
        baseline=read_variant(BASELINE, baseline),
        variants=make_variants(block_size, kv_cache, kernels, variant or (), max_gaps=max_gap),
        gate=limits,
        load=load,
        recording=recording,
        prompts=read_prompts(prompts or ()),
        accuracy=check if has_tasks or perplexity else None,
        keeps_rules=isinstance(limits, ContestGate) if rules is None else rules,
        has_control=control,
        timeout_s=timeout,
    )
    ranking = sweep(plan, out, display_for(sys.stderr))
    (print_json if as_json else print_ranking)(ranking)
    return EXIT_CODES[ranking.verdict]
