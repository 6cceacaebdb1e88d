"""`everytoken inspect`"""

import contextlib
import sys
import tempfile
from typing import Annotated

import typer
import uvicorn

from everytoken.cli.explain import Runs
from everytoken.cli.selecting import Since, Tenants, TokenizerSource, Until
from everytoken.errors import UserError, printable
from everytoken.explain.words import counted
from everytoken.inspector.saved import SavedRun
from everytoken.relay.listener import Port
from everytoken.selection import select
from everytoken.store.discovery import find
from everytoken.tokenizer import open_tokenizer

_DEFAULT_PORT = 8091


def _listen(host: str, number: int | None) -> Port:
    try:
        port = Port(host, _DEFAULT_PORT if number is None else number, "--host and --port")
        port.listen()
    except UserError:
        if number is None:
            return _listen(host, 0)
        raise
    return port


def command(
    runs: Runs,
    since: Since = None,
    until: Until = None,
    tenants: Tenants = None,
    tokenizer: TokenizerSource = None,
    host: Annotated[
        str, typer.Option(help="Where to listen. The page has no login, and shows the answers.")
    ] = "127.0.0.1",
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help=f"By default {_DEFAULT_PORT}, or else any free port."),
    ] = None,
) -> None:
    """Open saved traces in the inspector."""
    selection = select(since=since, until=until, tenants=tenants)
    found = find(runs, selection)
    found.require_traces()
    listening = _listen(host, port)
    with listening.socket, tempfile.TemporaryFile() as scratch:
        run = SavedRun(
            found,
            selection,
            name=printable(", ".join(map(str, runs))),
            tokenizer=open_tokenizer(tokenizer) if tokenizer else None,
            scratch=scratch,
        )
        for warning in run.warnings:
            print(printable(f"warning: {warning}"), file=sys.stderr)
        chosen = printable((selection.describe() or "").removeprefix("requests"))
        count = counted(run.count, "request")
        print(f"The inspector is at {listening.url} with {count}{chosen}.", flush=True)
        config = uvicorn.Config(run.app, lifespan="off", ws="none", log_level="error")
        with contextlib.suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listening.socket])
