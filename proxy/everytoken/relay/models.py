"""The values that the `model` label may take. They follow the engine's list as it changes."""

import asyncio
import contextlib
from collections.abc import Callable
from time import monotonic

import httpx
import msgspec

from everytoken.meter.formulas import UNKNOWN
from everytoken.meter.observer import Headers
from everytoken.wire.reading import count_in

_PAUSE_S = 1.0  # after a list that lacked the name, which any client can cause
_TIMEOUT_S = 5.0
_WAIT_S = 2.0
_MAX_LISTED = 4096
_MAX_UNLISTED = 8  # where no list can be had
_MAX_RETIRED = 64
_KEY_HEADERS = (b"authorization", b"x-api-key")


class _Entry(msgspec.Struct, gc=False):
    id: str = ""
    owned_by: str | None = None
    max_model_len: object = None


class _Listing(msgspec.Struct, gc=False):
    data: list[_Entry]


def _is_fit(model: str) -> bool:
    return 0 < len(model) <= 256 and model.isprintable()


class Models:
    def __init__(self, client: httpx.AsyncClient, *, on_owner: Callable[[str], None]) -> None:
        self.listed: dict[str, int | None] = {}  # with the longest sequence of each
        self.has_listing = False
        self.on_forgotten: Callable[[str], None] = lambda model: None
        self._client = client
        self._on_owner = on_owner
        self._retired: dict[str, None] = {}  # oldest first. Their series stay for a while.
        self._sought: set[str] = set()
        self._key: Headers = []
        self._due_s = 0.0
        self._listing: asyncio.Task[None] | None = None
        self._listed: asyncio.Future[None] | None = None  # done when `_sought` has been sought

    def _known_as(self, model: str) -> str | None:
        for name in (model, f"{model}:latest"):  # Ollama lists a name with its tag
            if name in self.listed or name in self._retired:
                return name
        return None

    def knows(self, model: str) -> bool:
        return self._known_as(model) is not None

    def label(self, model: str | None) -> str:
        if not model and len(self.listed) == 1:  # not named, or refused before its body was read
            return next(iter(self.listed))
        return (model and self._known_as(model)) or UNKNOWN

    def seek(self, model: str, headers: Headers, *, checked: bool) -> "asyncio.Future[None] | None":
        """A request or its answer named this model. Some engines only repeat the client's word.

        So a name becomes a label if the engine lists it. Where no list can be had, it does if the
        engine is one that `checked` it. The future, if any, is worth waiting for.
        """
        if self.knows(model) or not _is_fit(model):
            return None
        if checked and not self.has_listing and len(self.listed) < _MAX_UNLISTED:
            self.listed[model] = None
        if len(self._sought) < _MAX_LISTED:
            self._sought.add(model)
        self._key = [header for header in headers if header[0] in _KEY_HEADERS]
        self._listed = self._listed or asyncio.get_running_loop().create_future()
        if self._listing is None or self._listing.done():
            self._listing = asyncio.create_task(self._seek())
        is_soon = checked or monotonic() >= self._due_s
        return self._listed if is_soon and not self.knows(model) else None

    @staticmethod
    async def wait_for(listed: "asyncio.Future[None]") -> None:
        await asyncio.wait([listed], timeout=_WAIT_S)

    async def _seek(self) -> None:
        while self._listed:
            await asyncio.sleep(self._due_s - monotonic())
            listed, sought, key = self._listed, self._sought, self._key
            self._listed, self._sought, self._key = None, set(), []
            if not all(map(self.knows, sought)) or not self.has_listing:
                await self.refresh(key)
            if not (self.has_listing and all(map(self.knows, sought))):
                self._due_s = monotonic() + _PAUSE_S
            listed.set_result(None)

    async def refresh(self, key: Headers) -> None:
        with contextlib.suppress(httpx.HTTPError, ValueError, RecursionError, msgspec.DecodeError):
            response = await self._client.get("/v1/models", headers=key, timeout=_TIMEOUT_S)
            if entries := msgspec.json.decode(response.content, type=_Listing).data[-_MAX_LISTED:]:
                self._take(entries)

    def _take(self, entries: list[_Entry]) -> None:
        listed = {entry.id: count_in(entry.max_model_len) for entry in entries if _is_fit(entry.id)}
        self._retired = {
            name: None for name in (*self._retired, *self.listed) if name not in listed
        }
        self.listed, self.has_listing = listed, True
        for model in list(self._retired)[:-_MAX_RETIRED]:
            del self._retired[model]
            self.on_forgotten(model)
        if owner := entries[0].owned_by:
            self._on_owner(owner)

    def close(self) -> None:
        if self._listing:
            self._listing.cancel()
