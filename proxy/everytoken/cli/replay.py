"""`everytoken replay`"""

import logging
import math
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from everytoken.cli.selecting import Since, Tenants, Until
from everytoken.drive.replay import render
from everytoken.drive.replay.capacity import Goal, find_capacity
from everytoken.drive.replay.options import MOONCAKE_BLOCK_TOKENS, Options
from everytoken.drive.replay.recording import Recording
from everytoken.drive.replay.run import OnTrace, check_out, play
from everytoken.drive.replay.summary import Summary
from everytoken.errors import UserError, printable
from everytoken.files import indented_json, write_file
from everytoken.render.terminal import print_json
from everytoken.selection import select

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

_INTERRUPTED = 130


def _above_zero(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter(f"{value:g} is not a number above 0")
    return value


def _number(about: str, metavar: str, panel: str, **more: Any) -> Any:
    return typer.Option(
        help=about, metavar=metavar, callback=_above_zero, rich_help_panel=panel, **more
    )


def _flag(name: str, about: str, panel: str) -> Any:
    return typer.Option(name, help=about, rich_help_panel=panel)


@app.command()
def replay(
    run: Annotated[
        Path, typer.Argument(help="A folder recorded with --capture, or a Mooncake trace.")
    ],
    url: Annotated[str, typer.Argument(help="The engine, or anything before one.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the traces.")],
    since: Since = None,
    until: Until = None,
    tenants: Tenants = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")] = False,
    speed: Annotated[
        float | None, _number("Divide arrival times and pauses by X.", "X", "Load")
    ] = None,
    concurrency: Annotated[
        int | None, _number("Keep N requests open, in place of the recorded times.", "N", "Load")
    ] = None,
    search: Annotated[
        bool, _flag("--find-capacity", "Find the highest speed that meets the SLO.", "Load")
    ] = False,
    slo_ttft: Annotated[
        float | None,
        _number("The SLO's TTFT limit.", "SECONDS", "Load", envvar="EVERYTOKEN_SLO_TTFT"),
    ] = None,
    slo_tpot: Annotated[
        float | None,
        _number("The SLO's TPOT limit.", "SECONDS", "Load", envvar="EVERYTOKEN_SLO_TPOT"),
    ] = None,
    slo_share: Annotated[
        float, _number("The share of requests that must meet both.", "X", "Load", max=1)
    ] = 0.99,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Ask for this model.", rich_help_panel="Requests"),
    ] = None,
    greedy: Annotated[bool, _flag("--greedy", "Set temperature 0.", "Requests")] = False,
    allow_tools: Annotated[
        bool, _flag("--allow-tools", "Send requests that run a tool on the server.", "Requests")
    ] = False,
    allow_urls: Annotated[
        bool, _flag("--allow-urls", "Send requests that have the engine fetch a URL.", "Requests")
    ] = False,
    scale: Annotated[
        float, _number("Shorten shapes to this share of their lengths.", "X", "Requests", max=1)
    ] = 1.0,
    block_tokens: Annotated[
        int, _number("Tokens for each hash id of a Mooncake trace.", "N", "Requests", max=1 << 20)
    ] = MOONCAKE_BLOCK_TOKENS,
    timeout: Annotated[
        float, _number("How long the engine may be silent.", "SECONDS", "Requests")
    ] = Options.timeout_s,
) -> int:
    """Send recorded traffic to an engine, and write traces for `compare`.

    The engine's key is read from OPENAI_API_KEY.
    """
    if concurrency and (speed or search):
        raise UserError("--concurrency ignores the recorded times, so it takes no speed")
    if search and not (slo_ttft or slo_tpot):
        raise UserError("--find-capacity needs an SLO: give --slo-ttft, --slo-tpot or both")
    check_out(out)
    options = Options(
        chosen=select(since=since, until=until, tenants=tenants),
        speed=speed or 1.0,
        concurrency=concurrency,
        model=model,
        greedy=greedy,
        allow_tools=allow_tools,
        allow_urls=allow_urls,
        scale=scale,
        block_tokens=block_tokens,
        timeout_s=timeout,
    )
    logging.basicConfig(format="everytoken: %(message)s")
    with closing(Recording(run, options)) as recording:
        if described := options.chosen.describe():
            typer.echo(printable(f"Replaying {described}."), err=True)
        if search:
            goal = Goal(ttft_s=slo_ttft, tpot_s=slo_tpot, share=slo_share)
            return _search(recording, url=url, out=out, options=options, goal=goal, as_json=as_json)
        summary = play(recording, url=url, out=out, options=options)
    (print_json if as_json else render.print_summary)(summary)
    if not (summary.sent or summary.interrupted):
        raise UserError("every request was skipped")
    return _INTERRUPTED if summary.interrupted else 0


def _search(
    recording: Recording, *, url: str, out: Path, options: Options, goal: Goal, as_json: bool
) -> int:
    def try_out(trial: Options, on_trace: OnTrace) -> Summary:
        folder = out / f"speed-{trial.speed:g}"
        return play(recording, url=url, out=folder, options=trial, on_trace=on_trace)

    capacity = find_capacity(try_out, options=options, goal=goal)
    write_file(out / "capacity.json", indented_json(capacity))
    write_file(page := out / "capacity.html", render.capacity_page(capacity))
    (print_json if as_json else render.print_capacity)(capacity)
    typer.echo(printable(f"The plot is in {page}."), err=True)
    if capacity.limit == "interrupted":
        return _INTERRUPTED
    return 1 if capacity.speed is None else 0
