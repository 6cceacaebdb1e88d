"""Whom a purge is looking for, and what it has met on the way."""

import contextlib
import re
from dataclasses import dataclass, field
from pathlib import Path

from everytoken.meter.record import is_key_hash
from everytoken.store.books import Entries, Loss, enter, loss_of_file, lot_of

# Release 0.2.0 stored Claude Code's whole user: its device, its account, which may be cut at a `~`,
# and its session. Its tenant is now the account, or else the device.
_PACKED_USER = re.compile(
    r'(?:\{"device_id":\s*"|user_)([^"_]+)(?:",\s*"account_uuid":\s*"|_account_)([^"_~]*)(["_~])'
)
_TELLING_CHARACTERS = 12


def enter_damaged(run: Path, kind: str, count: int, *, path: Path) -> None:
    """Before a purge clears damage away, which readers could tell of until then."""
    with contextlib.suppress(OSError):
        enter(run, Entries([loss_of_file(path, kind, "damaged", count)]))


@dataclass
class Search:
    tenants: set[str]  # it gains the older spellings that are met
    keeps_usage: bool = False
    met: set[str] = field(default_factory=set)  # of `tenants`
    others: set[str] = field(default_factory=set)  # the tenants met that are not among them
    vouched: set[str] = field(default_factory=set)  # of `others`, as a proxy spelt them
    lot_bits: int = 8
    met_keys: bool = False  # some tenant is the hash of a key
    secrets: set[str] = field(default_factory=set)  # which made those hashes, by digests' key ids
    totalled: dict[tuple[str, float], str] = field(default_factory=dict)  # each trace's source
    receipts: dict[str, Path] = field(default_factory=dict)  # by name, for files that were moved
    deleted: set[str] = field(default_factory=set)  # the marks of files that the cap totalled
    orphans: list[Path] = field(default_factory=list)  # receipts whose file's name is nowhere

    def enter_erased(self, run: Path, kind: str, arrivals: list[float]) -> None:
        lots = {lot_of(tenant, self.lot_bits) for tenant in self.met}
        with contextlib.suppress(OSError):  # on a full disk, erasing comes first
            loss = Loss(kind, "purge", len(arrivals), min(arrivals), max(arrivals), lots)
            enter(run, Entries([loss]))

    def _spelt_of_old(self, tenant: str) -> set[str]:
        """Those of the tenants of which it is an older spelling."""
        if not (packed := _PACKED_USER.match(tenant)):
            return set()
        device, account, end = packed.groups()
        if end == "~" and len(account) >= _TELLING_CHARACTERS:
            return {name for name in self.tenants if name.startswith(account)}
        return {account or device} & self.tenants

    def is_theirs(self, tenant: object, *, is_vouched_for: bool = False) -> bool:
        if not isinstance(tenant, str):
            return False
        self.met_keys = self.met_keys or is_key_hash(tenant) is not None
        if tenant not in self.tenants and (names := self._spelt_of_old(tenant)):
            self.met |= names
            self.tenants.add(tenant)
        (self.met if tenant in self.tenants else self.others).add(tenant)
        if is_vouched_for and tenant not in self.tenants:
            self.vouched.add(tenant)
        return tenant in self.tenants
