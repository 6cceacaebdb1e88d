"""`everytoken explain`"""

import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from everytoken.cli.selecting import Since, Tenants, Until
from everytoken.errors import UserError
from everytoken.explain import cache_misses
from everytoken.explain.explanation import explain as explain_chosen
from everytoken.explain.load import load
from everytoken.files import indented_json
from everytoken.render import explanation as terminal
from everytoken.selection import select
from everytoken.store.captures.index import Index
from everytoken.store.discovery import find

_SHOWN, _SHOWN_IN_JSON = 5, 1000

Runs = Annotated[
    list[Path],
    typer.Argument(metavar="RUN...", help="Files or folders of traces, one for each replica."),
]


def command(
    runs: Runs,
    request: Annotated[
        str | None, typer.Option(metavar="ID", help="Explain this request alone.")
    ] = None,
    slowest: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help=f"List so many requests: {_SHOWN} by default, or {_SHOWN_IN_JSON:,} with --json.",
        ),
    ] = None,
    since: Since = None,
    until: Until = None,
    tenants: Tenants = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not text.")] = False,
) -> None:
    """Say where requests' time went, and whose requests held them up."""
    if request is not None and slowest is not None:
        raise UserError("give --request or --slowest, not both")
    selection = select(since=since, until=until, tenants=tenants)
    found = find(runs, selection)
    with closing(Index()) as captures:
        evidence, chosen = load(found, selection, captures=captures)
        if request is not None:
            chosen &= (evidence.table["id"] == request).to_numpy()
            if not chosen.any():
                raise UserError(
                    f"none of the {selection.describe() or 'requests'} has the id {request!r}. "
                    "An id is a response's x-request-id, and a request is traced when it ends"
                )
        captured = cache_misses.find(captures) if found.captures else None
    explanation = explain_chosen(
        evidence,
        chosen,
        slowest=slowest or (_SHOWN_IN_JSON if as_json else _SHOWN),
        selection=selection.describe(),
        captured=captured,
    )
    del evidence  # printing a thousand requests needs its room
    if as_json:
        sys.stdout.buffer.write(indented_json(explanation))
    elif request is None:
        terminal.print_run(explanation)
    else:
        terminal.print_requests(explanation)
