"""The headers of a replayed request: ours, then the recorded ones, then the operator's."""

import re
from collections.abc import Iterable

from everytoken import __version__
from everytoken.api_key import read_api_key
from everytoken.errors import UserError
from everytoken.meter.observer import Headers
from everytoken.relay.headers import NOT_TO_ENGINE, REQUEST_ID
from everytoken.store.captures.format import Entry
from everytoken.wire.request import MESSAGES

TENANT = "{tenant}"  # in the value of a --header
_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_OURS = NOT_TO_ENGINE | {REQUEST_ID, b"accept-encoding", b"content-encoding"}


def parse_headers(given: Iterable[str]) -> dict[str, str]:
    """A value may be a key, so no message quotes one."""
    headers: dict[str, str] = {}
    for number, text in enumerate(given, 1):
        name, colon, value = (part.strip() for part in text.partition(":"))
        if not (colon and _NAME.fullmatch(name) and value.isprintable()):
            raise UserError(f"--header number {number} is not NAME:VALUE, such as x-team:blue")
        if name.lower().encode() in _OURS:
            raise UserError(f"--header cannot set {name}: the replay does")
        if headers.setdefault(name.lower(), value) != value:
            raise UserError(f"--header gives {name} two values")
    return headers


def sends_tenant(entry: Entry, given: dict[str, str]) -> bool:
    """A key is not stored, and older captures do not say what named the tenant."""
    return entry.tenant_source not in (None, "key") or any(TENANT in v for v in given.values())


def _recorded(entry: Entry) -> dict[str, str | None]:
    headers = {"x-session-id": entry.session}  # a router may go by it
    kind, _, name = (entry.tenant_source or "").partition(":")
    if kind == "header" and _NAME.fullmatch(name) and name.encode() not in _OURS:
        headers[name] = entry.tenant
    if entry.priority is not None and entry.priority_in_header:
        headers["x-vllm-priority"] = str(entry.priority)
    return headers


class HeaderMaker:
    def __init__(self, given: dict[str, str]) -> None:
        self._given = given
        key = read_api_key()
        self._key = {"authorization": key and f"Bearer {key}"}

    def own(self) -> Headers:
        """For questions about the engine itself."""
        agent = {"user-agent": f"everytoken/{__version__}", "accept-encoding": "identity"}
        return self._encoded({**agent, **self._key}, tenant=None)

    def of(self, entry: Entry, *, endpoint: str, request_id: str) -> Headers:
        headers = {
            "content-type": "application/json",
            "user-agent": f"everytoken-replay/{__version__}",
            "anthropic-version": "2023-06-01" if endpoint == MESSAGES else None,
            **_recorded(entry),
            **self._key,
            REQUEST_ID.decode(): request_id,
        }
        return self._encoded(headers, tenant=entry.tenant)

    def _encoded(self, headers: dict[str, str | None], *, tenant: str | None) -> Headers:
        for name, given in self._given.items():
            if tenant or TENANT not in given:
                headers[name] = given.replace(TENANT, tenant or "")
        return [
            (name.encode(), value.encode())
            for name, value in headers.items()
            if value and value.isprintable()
        ]
