"""`everytoken report`"""

from pathlib import Path
from typing import Annotated

import typer

from everytoken.cli.selecting import AsJson, Html, Since, Skip, Tenants, Until
from everytoken.errors import UserError
from everytoken.render.html import write_page
from everytoken.render.report_page import report_page
from everytoken.render.report_terminal import print_report
from everytoken.render.terminal import print_json
from everytoken.report.keys import keys_of
from everytoken.report.result import build_report
from everytoken.selection import select
from everytoken.store.load import load_run
from everytoken.store.run import Slo


def command(
    runs: Annotated[
        list[Path],
        typer.Argument(
            metavar="RUN...",
            help="Files or folders of traces, such as one for each replica, or of "
            "`vllm bench serve` results.",
        ),
    ],
    by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY",
            help="Also sum up by tenant, model, route, instance, session, hour, day or label:NAME. "
            "Repeat for two keys at once.",
        ),
    ] = None,
    since: Since = None,
    until: Until = None,
    tenants: Tenants = None,
    skip: Skip = 0,
    slo_ttft: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", envvar="EVERYTOKEN_SLO_TTFT", help="Goodput's TTFT limit."),
    ] = None,
    slo_tpot: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", envvar="EVERYTOKEN_SLO_TPOT", help="Goodput's TPOT limit."),
    ] = None,
    as_json: AsJson = False,
    html: Html = None,
) -> None:
    """Show a run's usage, percentiles, throughput and goodput, and how full its engines were."""
    for name, limit in (("--slo-ttft", slo_ttft), ("--slo-tpot", slo_tpot)):
        if limit is not None and not 0 < limit < float("inf"):
            raise UserError(f"{name} must be a number of seconds above 0")
    keys = keys_of(by or [])
    chosen = select(since=since, until=until, tenants=tenants)
    loaded = load_run(
        runs,
        skip=skip,
        slo=Slo(ttft_s=slo_ttft, tpot_s=slo_tpot),
        selection=chosen,
        keys=["tenant", *(key.column for key in keys)],
        outputs=False,
    )
    result = build_report(loaded, keys, chosen)
    if html:
        write_page(html, report_page(result, loaded, keys), inputs=loaded.files)
    (print_json if as_json else print_report)(result)
