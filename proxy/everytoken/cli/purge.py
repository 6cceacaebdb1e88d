"""`everytoken purge`"""

from pathlib import Path
from typing import Annotated

import typer

from everytoken.capture.purge import purge_capture, purge_traces
from everytoken.errors import UserError
from everytoken.store.discovery import find

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def _trace_files(run: Path, *, has_captures: bool) -> list[Path]:
    try:
        return find([run]).require_traces()
    except UserError:
        if has_captures and not any(run.glob("*.jsonl*")):  # the traces' cap has taken them
            return []
        raise


@app.command()
def purge(
    runs: Annotated[list[Path], typer.Argument(help="Folders of traces, recorded or replayed.")],
    tenants: Annotated[
        list[str], typer.Option("--tenant", metavar="NAME", help="Whose. Repeat for more.")
    ],
) -> None:
    """Erase a tenant's captured requests and traces for good. The proxy may go on running."""
    captures = {run: find([run]).captures for run in runs}
    traces = [file for run in runs for file in _trace_files(run, has_captures=bool(captures[run]))]
    names = set(tenants)
    captured = sum(purge_capture(file, names) for files in captures.values() for file in files)
    traced = sum(purge_traces(file, names) for file in dict.fromkeys(traces) if file.exists())
    print(f"Erased {captured:,} captured requests and {traced:,} traces.")
