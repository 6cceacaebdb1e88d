"""`everytoken export`"""

import enum
import os
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from everytoken.cli.selecting import Since, Tenants, Until
from everytoken.drive.replay.mooncake import write_mooncake
from everytoken.drive.replay.options import MOONCAKE_BLOCK_TOKENS
from everytoken.errors import UserError, printable
from everytoken.selection import EVERYTHING, Selection, select
from everytoken.store.captures.episodes import episodes_of
from everytoken.store.captures.index import Index, index_of

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


class _Format(str, enum.Enum):
    mooncake = "mooncake"
    episodes = "episodes"


def _episode_lines(index: Index, *, chosen: Selection, warnings: list[str]) -> Iterator[bytes]:
    with_gaps = 0
    for episode in episodes_of(index, chosen=chosen):
        with_gaps += not episode.complete
        yield msgspec.json.encode(episode) + b"\n"
    if with_gaps:
        warnings.append(f'{with_gaps:,} of the episodes had gaps: see their "complete" and "gaps"')


def _write(lines: Iterator[bytes], out: Path | None) -> None:
    if (first := next(lines, None)) is None:
        raise UserError("there is nothing to export")
    if out is None:
        sys.stdout.buffer.write(first)
        sys.stdout.buffer.writelines(lines)
        return
    # Episodes are as private as the recording.
    with open(out, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(first)
        file.writelines(lines)


@app.command()
def export(
    run: Annotated[Path, typer.Argument(help="A folder recorded with --capture.")],
    form: Annotated[_Format, typer.Option("--format", help="What to write, as JSON Lines.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A new file, in place of stdout.")
    ] = None,
    since: Since = None,
    until: Until = None,
    tenants: Tenants = None,
    block_tokens: Annotated[
        int, typer.Option(min=1, metavar="N", help="Tokens for each hash id of a Mooncake trace.")
    ] = MOONCAKE_BLOCK_TOKENS,
) -> None:
    """Write a recording as a Mooncake trace for load tools, or as episodes for training."""
    if out is not None and out.is_file():
        raise UserError(f"--out {out} exists already: name a new file")
    chosen = select(since=since, until=until, tenants=tenants)
    is_mooncake = form is _Format.mooncake
    with closing(index_of(run, chosen=chosen if is_mooncake else EVERYTHING)) as index:
        if described := chosen.describe():
            typer.echo(printable(f"Exporting {described}."), err=True)
        if is_mooncake:
            _write(write_mooncake(index, block_tokens=block_tokens, warnings=index.warnings), out)
        else:
            _write(_episode_lines(index, chosen=chosen, warnings=index.warnings), out)
        for warning in index.warnings:
            typer.echo(printable(f"warning: {warning}"), err=True)
