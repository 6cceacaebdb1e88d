"""`everytoken purge`"""

import contextlib
import encodings
import os
import pkgutil
import shlex
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from everytoken.errors import UserError
from everytoken.meter.answer import id_of, key_of
from everytoken.meter.record import is_key_hash
from everytoken.relay.identity import Identity, capped
from everytoken.relay.secret import existing_secret
from everytoken.store.purge import erasure
from everytoken.store.purge.search import Search


def _as_stored(name: str, secret: bytes | None) -> set[str]:
    """What a proxy makes of this name under each kind of --tenant."""
    sent = [(b"x-tenant", os.fsencode(name))]
    as_key = [(b"authorization", os.fsencode(name))]
    proxy = partial(Identity, secret=secret or b"")
    names = {name, proxy(tenant_source="key").tenant_of_headers(as_key) if secret else None}
    with contextlib.suppress(UnicodeError):  # which no body can have held
        names.add(proxy(tenant_source="header:x-tenant").tenant_of_headers(sent))
        names.add(proxy(tenant_source="user").tenant_of_user(name, []))
        names.add(capped(name))  # as it was before such a name was hashed
    return {stored for stored in names if stored}


def _as_missent(name: str) -> set[str]:
    """What a proxy makes of it in a header of any other encoding. That may be another's name."""
    proxy, names = Identity(tenant_source="header:x-tenant"), set()
    for codec in () if name.isascii() else pkgutil.iter_modules(encodings.__path__):
        with contextlib.suppress(LookupError, UnicodeError):
            if not (sent := name.encode(codec.name)).isascii():
                names.add(proxy.tenant_of_headers([(b"x-tenant", sent)]))
    return {stored for stored in names if stored}


def _may_be_a_key(name: str, search: Search, secret: bytes | None) -> bool:
    """Whether it may stand in the files as a hash that this machine's secret does not give."""
    if not search.met_keys or is_key_hash(name) or _as_stored(name, None) & search.met:
        return False
    if search.secrets:
        return not secret or search.secrets != {id_of(key_of(secret))}
    return not _as_stored(name, secret) & search.met


def command(
    runs: Annotated[
        list[Path], typer.Argument(help="Folders of traces, recorded or replayed, or their parent.")
    ],
    tenants: Annotated[
        list[str],
        typer.Option("--tenant", metavar="NAME", help="Its name, or its key. Repeat for more."),
    ],
    keep_usage: Annotated[
        bool, typer.Option("--keep-usage", help="Keep its name and hourly totals, for billing.")
    ] = False,
) -> None:
    """Erase a tenant for good, and check that nothing is left. The proxy may go on running."""
    if not all(name.strip() for name in tenants):
        raise UserError("--tenant is empty: give a name or a key")
    secret = existing_secret()
    stored = {name for given in tenants for name in _as_stored(given, secret)}
    search = Search(stored, keeps_usage=keep_usage)
    done = erasure.purge(runs, search)
    if any(_may_be_a_key(name, search, secret) for name in tenants):
        done.left.append(
            "tenants here are hashes of keys, and this machine's secret may not be the one that "
            "made them: set EVERYTOKEN_SECRET as for each proxy, or give the name `key-...`"
        )
    missent = {name for given in tenants for name in _as_missent(given)}
    done.left += [
        f"a client may have sent the name in another encoding: add --tenant {shlex.quote(name)}"
        for name in sorted(missent & search.others - search.tenants)
    ]
    erased = f"{done.erased['captures']:,} captured requests and {done.erased['traces']:,} traces"
    if done.erased["totals"]:
        erased += f", and the totals of {done.erased['totals']:,} more"
    if done.left:
        raise UserError(f"the tenant is NOT wholly erased, though {erased} are:", details=done.left)
    # By number, since a name may be a key.
    unmet = [n for n, name in enumerate(tenants, 1) if not _as_stored(name, secret) & search.met]
    is_any_met = len(unmet) < len(tenants)
    if is_any_met:
        print(f"Erased {erased}.")
    for number in unmet:
        which = f"--tenant number {number}" if tenants[1:] else "this tenant"
        print(
            f"Found nothing of {which} to erase. `everytoken report --by tenant` lists the names."
        )
    if done.proxies:
        print(f"The inspector and the queues of {done.proxies:,} running proxy(s) are cleared.")
    if done.arrived_since:
        print(f"It is still sending: {done.arrived_since:,} request(s) that came since are kept.")
    kept = " but its name and hourly usage" * keep_usage
    earlier = " from before the purge" * bool(done.arrived_since)
    if is_any_met:
        print(f"Read again: nothing of it{earlier} is left{kept}.")
    if done.foreign:
        print(f"{done.foreign:,} other file(s) do not name it, and stay. A page may quote answers.")
