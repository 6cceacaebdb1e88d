"""`everytoken export`"""

import enum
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
from everytoken.files import writing
from everytoken.selection import Selection, select
from everytoken.store.captures.episodes import episodes_of
from everytoken.store.captures.index import Index, index_of
from everytoken.store.parquet import write_parquet


class _Format(str, enum.Enum):
    mooncake = "mooncake"
    episodes = "episodes"
    parquet = "parquet"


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
    with writing(out) as file:
        file.write(first)
        file.writelines(lines)


def command(
    runs: Annotated[
        list[Path],
        typer.Argument(
            metavar="RUN...",
            help="Folders of traces, or their parent. All formats but parquet need --capture.",
        ),
    ],
    form: Annotated[_Format, typer.Option("--format", help="What to write.")],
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
    """Write Parquet for a warehouse, a Mooncake trace for load tools, or episodes for training."""
    if out is not None and out.is_file():
        raise UserError(f"--out {out} exists already: name a new file")
    chosen = select(since=since, until=until, tenants=tenants)
    if described := chosen.describe():
        typer.echo(printable(f"Exporting {described}."), err=True)
    if form is _Format.parquet:
        if out is None:
            raise UserError("Parquet is binary: name a new file with --out")
        warnings = write_parquet(runs, chosen, out)
    elif form is _Format.mooncake:
        with closing(index_of(runs, chosen=chosen)) as index:
            warnings = index.warnings
            _write(write_mooncake(index, block_tokens=block_tokens, warnings=warnings), out)
    else:
        with closing(index_of(runs)) as index:  # an episode may reach past the period
            warnings = index.warnings
            _write(_episode_lines(index, chosen=chosen, warnings=warnings), out)
    for warning in warnings:
        typer.echo(printable(f"warning: {warning}"), err=True)
