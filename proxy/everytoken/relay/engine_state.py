"""What the proxy knows of its engine: whether it is up, what it serves and what it takes."""

import asyncio
import contextlib
from time import monotonic

import httpx

from everytoken.meter.formulas import UNKNOWN
from everytoken.meter.observer import Headers
from everytoken.wire.negotiation import Negotiation
from everytoken.wire.reading import list_in, object_in, text_in

_NEWS_LASTS_S = 5.0
_LISTING_PAUSE_S = 1.0
_PROBE_TIMEOUT_S = 5.0
_MAX_LISTED_MODELS = 256
_MAX_UNLISTED_MODELS = 8
_KEY_HEADERS = (b"authorization", b"x-api-key")


class EngineState:
    """Traffic is the news of the engine's health. It is probed only when someone asks."""

    def __init__(self, client: httpx.AsyncClient) -> None:
        self.client = client
        self.negotiation = Negotiation()
        self.is_up = False
        self.trouble = "the engine has not answered yet"
        self.models: set[str] = set()  # the values that the `model` label may take
        self._has_listing = False
        self._heard_s = self._listed_s = -_NEWS_LASTS_S
        self._probe: asyncio.Task[None] | None = None
        self._listing: asyncio.Task[None] | None = None

    def heard_from(self) -> None:
        self.is_up, self._heard_s = True, monotonic()

    def lost(self, trouble: str) -> None:
        self.is_up, self.trouble, self._heard_s = False, trouble, monotonic()
        self._has_listing = False
        self.negotiation.forget()

    @property
    def is_news_stale(self) -> bool:
        return not self.is_up or monotonic() - self._heard_s > _NEWS_LASTS_S

    async def probe(self, wait_s: float | None = None) -> None:
        """Update `is_up`. Callers share one probe, which goes on if they stop waiting."""
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._ask_health())
        await asyncio.wait([self._probe], timeout=wait_s)

    async def _ask_health(self) -> None:
        try:
            status = (await self.client.get("/health", timeout=_PROBE_TIMEOUT_S)).status_code
        except httpx.HTTPError as error:
            self.lost(str(error))
            return
        if status < 500 or status == 501:  # a server without the route is up all the same
            was_up = self.is_up
            self.heard_from()
            if not was_up:  # so that a model's counters start at zero, before its first request
                await self._list_models([])
        else:
            self.lost(f"the engine's /health answers {status}")

    def label(self, model: str | None) -> str:
        if not model and len(self.models) == 1:  # not named, or refused before its body was read
            return next(iter(self.models))
        return model if model is not None and model in self.models else UNKNOWN

    def saw_model(self, model: str, headers: Headers, *, checked: bool) -> None:
        """A response named its model. Some engines only repeat the client's word for it.

        So a name becomes a label if the engine lists it. Where no list can be had, it does if the
        engine is one that `checked` it.
        """
        if model in self.models:
            return
        if checked and not self._has_listing and len(self.models) < _MAX_UNLISTED_MODELS:
            self._admit(model)
        is_due = monotonic() - self._listed_s > _LISTING_PAUSE_S
        if is_due and (self._listing is None or self._listing.done()):
            self._listed_s = monotonic()
            key = [header for header in headers if header[0] in _KEY_HEADERS]
            self._listing = asyncio.create_task(self._list_models(key))

    async def _list_models(self, key: Headers) -> None:
        with contextlib.suppress(httpx.HTTPError, ValueError, RecursionError):
            response = await self.client.get("/v1/models", headers=key, timeout=_PROBE_TIMEOUT_S)
            for entry in map(object_in, list_in(object_in(response.json()).get("data")) or ()):
                self._has_listing = True
                self._admit(text_in(entry.get("id")) or UNKNOWN)
                if owner := text_in(entry.get("owned_by")):
                    self.negotiation.saw_owner(owner)

    def _admit(self, model: str) -> None:
        if len(self.models) < _MAX_LISTED_MODELS and len(model) <= 256 and model.isprintable():
            self.models.add(model)
