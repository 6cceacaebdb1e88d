"""The text of token ids, special ones included, from an engine or a tokenizer."""

import asyncio
from collections.abc import Awaitable, Callable

import httpx
import msgspec

from everytoken.timeouts import timeout

# A tokenizer returns one string for all its ids. With these four between the pieces, one call
# names many. Any vocabulary has them, and text hardly ever has them in this order.
_SEPARATOR = [3, 5, 2, 4]
_TIMEOUT_S = 10.0


class NamesUnavailable(Exception):
    """The message is shown on the page."""


class _Reply(msgspec.Struct):
    prompt: str


async def ask_engine(engine: httpx.AsyncClient, ids: list[int]) -> str:
    try:
        async with timeout(_TIMEOUT_S):
            response = await engine.post("/detokenize", json={"tokens": ids})
    except (httpx.HTTPError, asyncio.TimeoutError):
        raise NamesUnavailable("the engine did not answer /detokenize") from None
    if response.status_code != 200:
        raise NamesUnavailable(f"the engine answered /detokenize with {response.status_code}")
    try:
        return msgspec.json.decode(response.content, type=_Reply).prompt
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise NamesUnavailable("the engine's /detokenize is not vLLM's") from None


class TokenNames:
    def __init__(self, detokenize: Callable[[list[int]], Awaitable[str]]) -> None:
        self._detokenize = detokenize
        # However many pages are open, the engine sees one call at a time.
        self._turn = asyncio.Lock()

    async def of(self, pieces: list[list[int]]) -> list[str]:
        """A piece is one id, or the few that make up one character."""
        async with self._turn:
            separator = await self._detokenize(_SEPARATOR)
            joined = [token for piece in pieces for token in (*_SEPARATOR, *piece)]
            if separator:
                before, *texts = (await self._detokenize(joined)).split(separator)
                if not before and len(texts) == len(pieces):
                    return texts
            return [await self._detokenize(piece) for piece in pieces]
