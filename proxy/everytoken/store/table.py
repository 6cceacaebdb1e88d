"""One table of a run's requests, from which `report`, `compare`, `explain` and `inspect` work."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import inf, isfinite
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from everytoken.meter.record import Choice, Record
from everytoken.selection import EVERYTHING, Selection
from everytoken.store.columns import COLUMNS, Builder, Derive
from everytoken.store.discovery import Found, find
from everytoken.store.folder import made_at
from everytoken.store.ledger import Ledger, read_ledger
from everytoken.store.missing import without_receipts
from everytoken.store.receipts import receipt_of
from everytoken.store.schema import Records
from everytoken.store.strays import Stray, is_an_old_proxys, is_vouched_for

CHUNKS = ("chunk_at_us", "chunk_tokens", "chunk_kinds", "token_ids")  # most of a line

_DAMAGE = (ValueError, OverflowError)
_NONE = msgspec.Raw(b"[]")
_decode_counts = msgspec.json.Decoder(list[int], strict=False).decode
_CLOCK_STEP_S = 1.0
_PART_ROWS = 1 << 16  # each step on a frame has a fixed cost, of a hundred rows' reading
_MOST_TOKENS = 1 << 36  # so that no sum overflows


@dataclass(frozen=True)
class Table:
    rows: pl.DataFrame  # in the order of the files and their lines
    files: list[Path]
    ledger: Ledger  # of the chosen requests whose traces are gone
    warnings: list[str]  # of all that was deleted, dropped or damaged
    is_whole: bool  # but for what the ledger lost, rows and totals are just the chosen requests
    unreceipted: list[Path]  # files or a folder, of a proxy that wrote receipts, without those
    vanished: int  # files that were deleted during the reading, which the ledger may not know
    passed_over: tuple[float, float] | None  # the first and last arrival that was not chosen


def _decoder(unread: Iterable[str]) -> Callable[[bytes], Record]:
    """These keys of a choice are passed over, which is far quicker than parsing them."""
    empty = {name: None if name == "token_ids" else () for name in unread}
    fields: list[Any] = [
        (name, Any, msgspec.field(default=empty[name], name=f"-{name}")) for name in empty
    ]
    if "chunk_tokens" in empty:
        fields.append(("spelled", msgspec.Raw, msgspec.field(default=_NONE, name="chunk_tokens")))
    choice: Any = msgspec.defstruct("Choice", fields, bases=(Choice,), kw_only=True)
    choices: Any = ("choices", list[choice], [])
    record: Any = msgspec.defstruct("Record", [choices], bases=(Record,), kw_only=True)
    # Not strict: a trace that went through a data frame has counts such as 6000.0.
    return msgspec.json.Decoder(record, strict=False).decode


@lru_cache(maxsize=1 << 10)
def _ones(count: int) -> msgspec.Raw:
    return msgspec.Raw(b"[%b1]" % (b"1," * (count - 1)))


def bundles_of(choice: Choice) -> list[int] | None:
    """Its `chunk_tokens`, even if they are `unread`. None may stand for a token in each chunk."""
    spelled: msgspec.Raw | None = getattr(choice, "spelled", None)
    if spelled is None:
        return choice.chunk_tokens
    count = len(choice.chunk_at_us)
    if not count or spelled == _ones(count):
        return None
    try:
        return _decode_counts(spelled)
    except msgspec.DecodeError as error:
        raise ValueError(f"chunk_tokens: {error}") from None


def _check(record: Record) -> None:
    took_s, held_s, upload_s = record.duration_s, record.held_back_s, record.upload_s or 0.0
    ttft_s, queue_s, engine_s = record.ttft_s or 0.0, record.queue_s or 0.0, record.engine_s or 0.0
    if not isfinite(record.started_at + took_s + held_s + upload_s + ttft_s + queue_s + engine_s):
        raise ValueError("a time is not a finite number")
    made, read, cached = record.output_tokens, record.prompt_tokens or 0, record.cached_tokens or 0
    is_negative = took_s < 0 or held_s < 0 or upload_s < 0 or ttft_s < 0 or queue_s < 0
    if is_negative or made | read | cached < 0:
        raise ValueError("a time or a count is negative")
    if made + read + cached > _MOST_TOKENS:
        raise ValueError("a count is too large")


class _Reader:
    def __init__(self, builder: Builder, chosen: Selection, unread: Iterable[str]) -> None:
        self.losses: list[str] = []
        self.doubts: list[str] = []
        self.unreceipted: list[Path] = []
        self.copies = self.vanished = self.damaged = 0
        self.passed_over = (inf, -inf)
        self._builder, self._chosen, self._decode = builder, chosen, _decoder(unread)
        self._seen: set[int] = set()
        self._receipts: set[str] = set()  # the names of those of the files that were read

    def read(self, file: Path, from_s: float | None, ledger: Ledger, *, has_seals: bool) -> None:
        stray, copies = None, self.copies
        if not is_vouched_for(file):
            stray = Stray(file, self._decode, ledger, has_seals=has_seals)
        decode = stray.decode if stray else self._decode
        records = Records(file, decode, warnings=self.losses, from_s=from_s)
        try:
            for number, record in self._chosen_in(file, records):
                if (identity := hash((record.id, record.started_at))) in self._seen:
                    self.copies += 1
                    continue
                if stray and not stray.admits(record):
                    continue
                try:
                    _check(record)
                    self._builder.add(record)
                    self._seen.add(identity)
                except _DAMAGE as error:
                    records.refuse(number, error)
        except FileNotFoundError:
            self.vanished += 1
            self.losses.append(f"{file} was deleted while the run was read, and is left out")
        self.damaged += records.lost
        self.losses += stray.warnings() if stray else []
        self.unreceipted += [file] if stray and stray.lacks_a_receipt else []
        # No proxy writes a request twice, so a receipt has counted it in the place of another.
        receipt = receipt_of(file)
        if self.copies > copies and receipt.name not in self._receipts and receipt.exists():
            self.losses.append(
                f"{file} repeats {self.copies - copies:,} request(s) of the run, so a line may "
                "have been written over, and usage may be too low"
            )
        self._receipts.add(receipt.name)

    def _chosen_in(self, file: Path, records: Records[Record]) -> Iterator[tuple[int, Record]]:
        selects = bool(self._chosen)
        # A proxy writes each line as its request ends, so in its files the ends only go forward.
        is_watched, latest_s = made_at(file) is not None, -inf
        for number, record in records:
            at = record.started_at
            # A proxy that names its instance keeps a clock that cannot step.
            if is_watched and record.instance is None:
                step_s, latest_s = latest_s - at - record.duration_s, at + record.duration_s
                if step_s > _CLOCK_STEP_S:
                    is_watched = False
                    self.doubts.append(
                        f"{file}, line {number}: the clock stepped back by {step_s:.1f} s, so "
                        "requests seem to overlap, and throughput reads too high"
                    )
            if selects and not self._chosen.holds(at, record.tenant):
                self.passed_over = min(self.passed_over[0], at), max(self.passed_over[1], at)
            else:
                yield number, record


def _turn(file: Path) -> tuple[bool, float]:
    """The oldest of every folder first, since a running proxy deletes those next.

    Other files come last, so that an edited copy gives way to the proxy's own line.
    """
    return not (receipt_of(file).exists() or is_an_old_proxys(file)), made_at(file) or inf


def read_table(
    runs: Found | Sequence[Path],
    chosen: Selection = EVERYTHING,
    *,
    keys: Iterable[str] = COLUMNS,
    derive: Sequence[Derive] = (),
    unread: Iterable[str] = ("token_ids",),
    with_neighbours: bool = False,
    spill: Callable[[pl.DataFrame], None] | None = None,
) -> Table:
    """A row for each chosen request, with `id`, `started_at`, `keys` and `folder`.

    `unread` names the `CHUNKS` that `derive` does not need. It finds them empty.
    `with_neighbours` adds at least all other requests that ran beside the chosen ones.
    `spill` is given the rows in parts, and the table keeps none.
    """
    found = runs if isinstance(runs, Found) else find(runs, chosen)
    found.require_traces()
    ledger = read_ledger(found, replace(chosen, tenants=frozenset()) if with_neighbours else chosen)
    builder = Builder(keys, derive)
    reader = _Reader(builder, EVERYTHING if with_neighbours else chosen, unread)
    files, bare_copies = sorted(found.traces, key=_turn), without_receipts(found)
    places = {file: str(file.resolve().parent) for file in files}
    folders = pl.Enum(list(dict.fromkeys(places.values())))
    parts = [builder.take().with_columns(pl.Series("folder", dtype=folders))]
    owners: list[pl.Series] = []
    for file in files:
        before = len(builder)
        reader.read(
            file, found.from_s.get(file), ledger, has_seals=bool(ledger.receipts or bare_copies)
        )
        owners.append(
            pl.Series("folder", [places[file]], folders).new_from_index(0, len(builder) - before)
        )
        if len(builder) >= _PART_ROWS or (file is files[-1] and len(builder)):
            (spill or parts.append)(builder.take().hstack([pl.concat(owners, rechunk=True)]))
            owners = []
    if reader.copies:
        reader.doubts.append(f"{reader.copies:,} request(s) appear twice, and are counted once")
    for folder in bare_copies:
        reader.doubts.append(f"{folder} lacks its hidden files, so a loss or a kill may go unseen")
    ledger.missing_traces += reader.damaged
    is_lossy = ledger.missing or ledger.unreadable
    lacks_files = not found.asides.issuperset(found.warnings)
    first_at, last_at = reader.passed_over
    return Table(
        rows=pl.concat(parts, rechunk=False),  # joining the parts would double the memory
        files=files,
        ledger=ledger,
        warnings=[*found.warnings, *ledger.warnings("traces"), *reader.losses, *reader.doubts],
        is_whole=not (is_lossy or ledger.straddling or reader.losses or lacks_files),
        unreceipted=bare_copies or reader.unreceipted,
        vanished=reader.vanished,
        passed_over=(first_at, last_at) if first_at <= last_at else None,
    )
