"""The functions behind the public names."""

import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

from everytoken.errors import UserError
from everytoken.meter.record import Record
from everytoken.selection import Moment, Selection, select
from everytoken.store.captures.episodes import Episode, episodes_of
from everytoken.store.captures.index import index_of
from everytoken.store.discovery import find
from everytoken.store.ledger import read_ledger
from everytoken.store.schema import Records, decode_trace

_Run = str | os.PathLike[str]


class ReadWarning(UserWarning):
    """Something is left out, because it was deleted, dropped, cut short or damaged."""


def _warn(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(message, ReadWarning, stacklevel=3)


def read(
    run: _Run,
    *more: _Run,
    since: Moment | None = None,
    until: Moment | None = None,
    tenant: str | Iterable[str] | None = None,
) -> Iterator[Record]:
    """The traces of files and folders: file by file, and in each in the order that they ended.

    They are those that arrived from `since` and before `until`, each a datetime, a date, Unix
    seconds, or text as `--since` takes it. A path that holds no traces raises `ReadError` at once.
    A key that an earlier release did not write has its default, which is None where unknown.
    """
    chosen = select(
        since=since, until=until, tenants=[tenant] if isinstance(tenant, str) else tenant
    )
    if tenant is not None and not chosen.tenants:
        raise UserError("tenant is empty: leave it out to read every tenant")
    found = find(map(Path, (run, *more)), chosen)
    found.require_traces()
    _warn([*found.warnings, *read_ledger(found, chosen).warnings("traces", of_purges=False)])
    return _traces(found.traces, chosen)


def _traces(files: list[Path], chosen: Selection) -> Iterator[Record]:
    for file in files:
        left_out: list[str] = []
        try:
            for _, record in Records(file, decode_trace, warnings=left_out):
                if chosen.holds(record.started_at, record.tenant):
                    yield record
        except FileNotFoundError:
            left_out.append(f"{file} was deleted before it was reached, and is left out")
        _warn(left_out)


def episodes(run: _Run, *more: _Run) -> Iterator[Episode]:
    """Each session of runs recorded with `--capture full`, by its start, one at a time."""
    with closing(index_of(map(Path, (run, *more)), of_purges=False)) as index:
        _warn(index.warnings)
        yield from episodes_of(index)
