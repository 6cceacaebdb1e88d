"""Finds a run's files. Every command that takes a RUN starts here."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from math import inf
from pathlib import Path

from everytoken.errors import UserError
from everytoken.files import is_json_name, is_text, read_start
from everytoken.selection import EVERYTHING, Selection
from everytoken.store import books
from everytoken.store.folder import CAPTURES, RECEIPT, STEPS, TRACES, first_name, suffix_of
from everytoken.store.orders import PROXY, open_since
from everytoken.store.schema import ONE_A_LINE, end_of

find_keys = re.compile(r'"(\w+)"\s*:').findall
_START = re.compile(r'\s*\{"schema": ?\d+, ?"id"')
is_indented = re.compile(r"\s*(\[|\{\s*\n)").match  # or an array: not an object a line
_OF_A_REPLAY = ("replay.json", "replay.plan", "capacity.json")
_PEEK_BYTES, _LONGEST_PEEKED_BYTES = 1 << 14, 1 << 22
_DISORDER_S = 600.0  # a proxy writes lines as requests end, give or take moments
_LEAD_S = 60.0  # what ended so shortly before a period may have begun a backlog in it
_LONGEST_REQUEST_S = 86_400.0


@dataclass
class Found:
    """Each file once: folder by folder, and in each the oldest first."""

    runs: list[Path]
    traces: list[Path] = field(default_factory=list)
    captures: list[Path] = field(default_factory=list)
    steps: list[Path] = field(default_factory=list)
    books: list[Path] = field(default_factory=list)  # of the ledger
    others: list[Path] = field(default_factory=list)  # JSON, such as bench results
    folders: list[Path] = field(default_factory=list)  # that were read whole
    pruned: list[Path] = field(default_factory=list)  # trace files wholly outside the period
    from_s: dict[Path, float] = field(default_factory=dict)  # of those that begin well before it
    without_traces: list[Path] = field(default_factory=list)  # of `runs`
    warnings: list[str] = field(default_factory=list)
    asides: set[str] = field(default_factory=set)  # of `warnings`, those that leave usage whole
    open_since: float = inf  # a running proxy had yet to write requests of then or later

    def leave_out(self, warning: str, *, has_usage: bool) -> None:
        self.warnings.append(warning)
        if not has_usage:
            self.asides.add(warning)

    def require_traces(self) -> list[Path]:
        """A run that has none is an error, unless its ledger tells where they went."""
        for run in self.without_traces:
            causes = "".join(f"; {warning}" for warning in self.warnings[:1])
            hint = "`everytoken serve --trace-dir` writes them"
            raise UserError(f"{run} holds no traces: {hint}{causes}")
        return self.traces


def starts_a_trace(start: str) -> bool:
    """Whether a file that begins with this text holds traces."""
    if _START.match(start):
        return True
    return set(find_keys(start)) >= {"started_at", "duration_s", "outcome"}


def is_bookkeeping(path: Path) -> bool:
    is_a_receipt = suffix_of(path.name[1:]) == RECEIPT
    return (
        is_a_receipt or path.name in (books.NEWEST, books.STOPPED) or bool(PROXY.match(path.name))
    )


def walk(run: Path, *, hidden: bool, trouble: list[str]) -> Iterator[tuple[Path, list[Path]]]:
    """Each folder at any depth, with its files. No link is followed back up."""
    if not run.exists():
        raise UserError(f"{run}: no such file or folder")
    if not run.is_dir():
        if not run.is_file():
            raise UserError(f"{run} is not a regular file: save the run to a file first")
        yield run.parent, [run]
        return

    def tell(error: OSError) -> None:
        if Path(error.filename).name != "lost+found" and not isinstance(error, FileNotFoundError):
            trouble.append(f"cannot read {error.filename}: {error.strerror}")

    seen = set(run.resolve().parents)
    for top, folders, files in os.walk(run, onerror=tell, followlinks=True):
        if (real := (folder := Path(top)).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        for names in (folders, files):
            # Hidden files are editors' and archivers' leavings, and our own drafts.
            names[:] = sorted(name for name in names if hidden or name[0] != ".")
        # One that cannot be looked at stays, for its reader to tell of.
        paths = (folder / name for name in files)
        yield folder, [path for path in paths if os.path.isfile(path) or not os.path.lexists(path)]


def edge_lines(path: Path) -> tuple[bytes, bytes]:
    """A file's first line and its last whole one. A very long line comes cut."""
    with open(path, "rb", _PEEK_BYTES) as file:
        first, size = file.readline(_LONGEST_PEEKED_BYTES), os.fstat(file.fileno()).st_size
        for count in (_PEEK_BYTES, _PEEK_BYTES << 4, _LONGEST_PEEKED_BYTES):
            file.seek(max(0, size - count))
            tail = file.read(count)
            end = max(0, tail.rfind(b"\n"))
            if (start := tail.rfind(b"\n", 0, end) + 1) or count >= size:
                break
    return first.rstrip(), tail[start:end].rstrip()


def _is_outside(path: Path, chosen: Selection, found: Found) -> bool:
    """By a proxy's first and last lines, since copying changes a file's own times."""
    try:
        first, last = map(end_of, edge_lines(path))
    except OSError:
        return False
    from_s, until_s = chosen.since_s - _DISORDER_S, chosen.until_s + _LONGEST_REQUEST_S
    if (first < from_s and last < from_s) or (first > until_s and last > until_s):
        return True
    if first < chosen.since_s - _LEAD_S:
        found.from_s[path] = chosen.since_s - _LEAD_S
    return False


def _is_a_sidecar(path: Path, start: str) -> bool:
    """Such as a checksum: the file that it is named after is there, or it can hold no records."""
    named = path.with_name(first_name(path.name))
    if named != path and named.exists() and named.stat().st_size:
        return True
    return is_text(start) and not find_keys(start) if start else not path.stat().st_size


def _is_renamed(path: Path, found: Found) -> bool:
    """Whether it holds traces under a name such as `.jsonl.1`, which keeps it from the cap."""
    with contextlib.suppress(UserError, OSError):
        if _START.match(start := read_start(path, _PEEK_BYTES)):
            return True
        if _is_a_sidecar(path, start):
            return False
    if ours := suffix_of(first_name(path.name)):
        warning = f"{path} is left out: unpack it, or give it back its name"
        found.leave_out(warning, has_usage=ours not in (STEPS, CAPTURES))
    return False


def _kind(path: Path, found: Found, *, is_named: bool) -> list[Path] | None:
    """The list that it belongs in."""
    ours = suffix_of(path.name.removesuffix(".gz"))
    if ours == TRACES:  # even if its start is damaged
        return found.traces
    if is_bookkeeping(path):
        return None
    if path.suffix == CAPTURES:
        return found.captures
    if ours == STEPS:
        return found.steps
    if ours == books.SUFFIX:
        return found.books
    if not (is_named or is_json_name(path)):
        return found.traces if _is_renamed(path, found) else None
    try:
        start = read_start(path)
    except UserError as error:
        if is_named:
            raise
        found.warnings.append(f"{error}, so it is left out")
        return None
    if not starts_a_trace(start):
        return found.others
    if is_named or _START.match(start):
        return found.traces
    if "endpoint" not in find_keys(start):  # as with the requests in `explain --json`
        return None
    if is_indented(start):
        found.leave_out(f"{path} is left out{ONE_A_LINE}", has_usage=True)
        return None
    return found.traces


def _starred(runs: list[Path]) -> list[Path]:
    """The proxies' folders of which all is named but the hidden files, as by a shell's `*`."""
    named = set(runs)
    parents = {run.parent for run in runs} - named
    homes = (home for home in parents if any(map(is_bookkeeping, home.glob(".everytoken-*"))))
    return sorted(home for home in homes if named.issuperset(home.glob("[!.]*")))


def find(runs: Iterable[Path], chosen: Selection = EVERYTHING) -> Found:
    """The files of these files and folders, at any depth, but for traces outside the period."""
    found = Found(runs=list(runs))
    has_period = bool(Selection(since_s=chosen.since_s, until_s=chosen.until_s))
    kinds: dict[str, list[Path] | None] = {}  # by real names, which hash faster than paths
    found.folders = _starred(found.runs)
    asked = set(found.folders)
    found.open_since = min(map(open_since, asked), default=inf)
    for run in found.runs:
        has_traces = False
        recorded: list[Path] = []
        replays: list[Path] = []
        for folder, paths in walk(run, hidden=False, trouble=found.warnings):
            if any(map(folder.is_relative_to, replays)):
                continue
            is_replay = any(path.name in _OF_A_REPLAY for path in paths)
            if is_replay and any(map(folder.is_relative_to, recorded)):
                replays.append(folder)
                warning = f"{folder} is a replay inside a run, and is left out"
                found.leave_out(warning, has_usage=False)
                continue
            found.folders += [folder] * run.is_dir()
            if folder not in asked:  # now, since a trace may soon go to a file that is not listed
                asked.add(folder)
                found.open_since = min(found.open_since, open_since(folder))
            home = os.path.realpath(folder)
            for path in paths:
                real = os.path.realpath(path) if os.path.islink(path) else f"{home}/{path.name}"
                if real not in kinds:
                    kinds[real] = kind = _kind(path, found, is_named=path == run)
                    if (
                        has_period
                        and suffix_of(path.name) == TRACES
                        and _is_outside(path, chosen, found)
                    ):
                        found.pruned.append(path)
                    elif kind is not None:
                        kind.append(path)
                has_traces |= kinds[real] is found.traces or kinds[real] is found.books
                if kinds[real] is found.traces and folder not in recorded[-1:]:
                    recorded.append(folder)
        if not has_traces:
            found.without_traces.append(run)
    # A shell's `*` names a proxy's other files along with its traces.
    homes = {path.parent for path in (*found.traces, *(book.parent for book in found.books))}
    parts = {*found.steps, *(path.parent for path in found.captures)}
    parts.update(filter(is_bookkeeping, found.runs))
    found.without_traces = [
        run for run in found.without_traces if not (run in parts and run.parent in homes)
    ]
    found.captures.sort(key=lambda path: (path.name, path))
    return found
