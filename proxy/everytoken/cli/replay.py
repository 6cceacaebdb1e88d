"""`everytoken replay`"""

import logging
import math
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from everytoken.cli.selecting import AsJson, Since, Tenants, Until
from everytoken.drive.replay import open_recording, render
from everytoken.drive.replay.capacity import Goal, find_capacity, recorded_rate
from everytoken.drive.replay.headers import parse_headers
from everytoken.drive.replay.options import Options, TimeUnit
from everytoken.drive.replay.recording import Recording
from everytoken.drive.replay.run import OnTrace, check_out, play
from everytoken.drive.replay.sender import parse_url
from everytoken.drive.replay.summary import Summary
from everytoken.errors import UserError, printable
from everytoken.files import indented_json, write_file
from everytoken.render.terminal import print_json
from everytoken.selection import select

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


def _runs_and_urls(places: list[str]) -> tuple[list[Path], list[str]]:
    first = next((at for at, place in enumerate(places) if "://" in place), len(places) - 1)
    if not first:
        raise UserError("give a recording and then an engine: replay RUN... URL --out DIR")
    for url in places[first:]:
        parse_url(url)
    return [Path(run) for run in places[:first]], places[first:]


def command(
    places: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN... URL...",
            help="Folders recorded with --capture, their parent, or a Mooncake trace. Then the "
            "engine, or anything before one, or a URL for each replica.",
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the traces.")],
    since: Since = None,
    until: Until = None,
    tenants: Tenants = None,
    sample: Annotated[
        float | None,
        _number("Send this share of the sessions, each whole.", "SHARE", "Load", max=1),
    ] = None,
    as_json: AsJson = False,
    speed: Annotated[
        float | None, _number("Divide arrival times and pauses by X.", "X", "Load")
    ] = None,
    concurrency: Annotated[
        int | None, _number("Keep N requests open, in place of the recorded times.", "N", "Load")
    ] = None,
    engines: Annotated[
        int | None, _number("How many engines a router at the URL has behind it.", "N", "Load")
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
    headers: Annotated[
        list[str] | None,
        typer.Option(
            "--header",
            metavar="NAME:VALUE",
            help="Send this header too. {tenant} in it stands for the request's tenant.",
            rich_help_panel="Requests",
        ),
    ] = None,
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
        int | None,
        _number("Tokens for each hash id: 512, or Bailian's 16.", "N", "Trace files", max=1 << 20),
    ] = None,
    time_unit: Annotated[
        TimeUnit | None,
        typer.Option(help="Of its times: ms, or Bailian's s.", rich_help_panel="Trace files"),
    ] = None,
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
    runs, urls = _runs_and_urls(places)
    check_out(out)
    options = Options(
        chosen=select(since=since, until=until, tenants=tenants),
        sample=sample,
        speed=speed or 1.0,
        engines=engines,
        headers=parse_headers(headers or ()),
        time_unit=time_unit,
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
    with closing(open_recording(runs, options)) as recording:
        if described := options.chosen.describe():
            typer.echo(printable(f"Replaying {described}."), err=True)
        if search:
            goal = Goal(ttft_s=slo_ttft, tpot_s=slo_tpot, share=slo_share)
            return _search(
                recording, urls=urls, out=out, options=options, goal=goal, as_json=as_json
            )
        summary = play(recording, urls=urls, out=out, options=options)
    (print_json if as_json else render.print_summary)(summary)
    if not (summary.sent or summary.interrupted):
        raise UserError("every request was skipped")
    return _INTERRUPTED if summary.interrupted else 0


def _search(
    recording: Recording, *, urls: list[str], out: Path, options: Options, goal: Goal, as_json: bool
) -> int:
    def try_out(trial: Options, on_trace: OnTrace) -> Summary:
        folder = out / f"speed-{trial.speed:g}"
        return play(recording, urls=urls, out=folder, options=trial, on_trace=on_trace)

    recorded_per_s = recorded_rate(recording, engines=options.engines or len(urls))
    capacity = find_capacity(try_out, options=options, goal=goal, recorded_per_s=recorded_per_s)
    write_file(out / "capacity.json", indented_json(capacity))
    write_file(page := out / "capacity.html", render.capacity_page(capacity))
    (print_json if as_json else render.print_capacity)(capacity)
    typer.echo(printable(f"The plot is in {page}."), err=True)
    if capacity.limit == "interrupted":
        return _INTERRUPTED
    return 1 if capacity.speed is None else 0
