"""Asks an OpenAI-compatible endpoint, and tells a failure from an answer."""

import asyncio
import json
import math
import re
import secrets
from dataclasses import dataclass, field
from typing import Any, TypeVar

import httpx
import msgspec

from everytoken.errors import UserError
from everytoken.store.run import ACCURACY_ID_PREFIX
from everytoken.timeouts import timeout

CHAT, COMPLETIONS = "chat/completions", "completions"
_RETRY_WAITS_S = (0.5, 2.0)
_GIVE_UP_AFTER = 3  # requests in a row that failed through no fault of their own
_SHORTEST_SECRET = 8  # a shorter key is a placeholder such as `none`, which an answer may hold
_ABOUT_THE_REQUEST = (400, 413, 422)
_WORTH_A_RETRY = (408, 429, 500, 502, 503, 504)

_Body = TypeVar("_Body")


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str | None = None  # by default, the one that it serves
    api_key: str | None = field(default=None, repr=False)
    extra_body: dict[str, Any] = field(default_factory=dict)
    concurrency: int = 1
    timeout_s: float = 900.0


class Reply(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What is kept of a response: a chat's text, or the logprobs of a prompt."""

    text: str = ""
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    logprobs: list[float] = []
    top_tokens: list[str] = []


class RequestFailed(Exception):
    """No answer came. The message says why."""


class _Message(msgspec.Struct):
    content: str | None = None


class _Logprobs(msgspec.Struct):
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float] | None] | None = None


class _Choice(msgspec.Struct):
    message: _Message | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None


class _Response(msgspec.Struct):
    choices: list[_Choice]
    usage: _Usage | None = None


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


def _message(response: httpx.Response) -> str:
    try:
        body = response.json()
        error = body.get("error", body)
        return str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, KeyError, AttributeError, RecursionError):
        return response.text


def _prompt_logprobs(choice: _Choice, prompt_tokens: int | None) -> Reply:
    found = choice.logprobs or _Logprobs()
    # The first token has no logprob, and the last one was generated.
    end = prompt_tokens or len(found.token_logprobs) - 1
    logprobs = [value for value in found.token_logprobs[1:end] if value is not None]
    if not logprobs or len(logprobs) != end - 1 or not math.isfinite(sum(logprobs)):
        raise RequestFailed("the endpoint gave no prompt logprobs for `echo` with `logprobs`")
    tops = (found.top_logprobs or [])[1:end]
    top_tokens = [max(top, key=top.__getitem__) if top else "" for top in tops]
    return Reply(prompt_tokens=end, logprobs=logprobs, top_tokens=top_tokens)


class Client:
    def __init__(self, endpoint: Endpoint) -> None:
        try:
            url = httpx.URL(endpoint.url)
        except httpx.InvalidURL as error:
            raise UserError(f"not a URL: {error}") from None
        path = url.path.rstrip("/").removesuffix(f"/{CHAT}").removesuffix("/v1")
        self._shown_url = url.copy_with(userinfo=b"")
        self._failures = 0
        self._timeout_s = endpoint.timeout_s
        self._key = key = endpoint.api_key or ""
        self.http = httpx.AsyncClient(
            base_url=url.copy_with(path=f"{path}/v1/"),
            headers={"authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(None, connect=10),
            limits=httpx.Limits(max_connections=None),
        )

    def _hide_key(self, text: str) -> str:
        """An endpoint may quote the key, and what it says is printed and saved."""
        if not self._key:
            return text
        forms = "|".join(map(re.escape, (self._key, json.dumps(self._key)[1:-1])))
        is_a_word = len(self._key) < _SHORTEST_SECRET
        return re.sub(rf"(?<!\w)(?:{forms})(?!\w)" if is_a_word else forms, "[the key]", text)

    def _cause(self, response: httpx.Response) -> str:
        text = " ".join(self._hide_key(_message(response)).split())
        return f"HTTP {response.status_code}: {text[:200]}"

    async def _call(self, route: str, body: dict[str, Any] | None, shape: type[_Body]) -> _Body:
        if self._failures >= _GIVE_UP_AFTER:
            raise RequestFailed(f"not sent, after {_GIVE_UP_AFTER} failures in a row")
        method = "POST" if body else "GET"
        for wait_s in (*_RETRY_WAITS_S, None):
            headers = {"x-request-id": ACCURACY_ID_PREFIX + secrets.token_hex(8)}
            try:
                # The library's own timeout starts again with every byte that arrives.
                async with timeout(self._timeout_s):
                    response = await self.http.request(method, route, json=body, headers=headers)
            except asyncio.TimeoutError:
                cause, retry = f"Timeout: no whole answer in {self._timeout_s:g} s", False
            except httpx.HTTPError as error:
                cause = self._hide_key(f"{type(error).__name__}: {error}".removesuffix(": "))
                retry = not isinstance(error, httpx.TimeoutException)
            else:
                if response.is_success or response.status_code in _ABOUT_THE_REQUEST:
                    self._failures = 0
                    return self._decode(response, shape)
                cause, retry = self._cause(response), response.status_code in _WORTH_A_RETRY
            if not retry or wait_s is None:
                break
            await asyncio.sleep(wait_s)
        self._failures += 1
        raise RequestFailed(cause)

    def _decode(self, response: httpx.Response, shape: type[_Body]) -> _Body:
        if not response.is_success:
            raise RequestFailed(self._cause(response))
        try:
            return msgspec.json.decode(response.content, type=shape)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            cause = self._cause(response)
            raise RequestFailed(f"not an OpenAI response ({error}): {cause}") from None

    async def served_model(self) -> str:
        try:
            models = [model.id for model in (await self._call("models", None, _Models)).data]
        except RequestFailed as error:
            hint = "; set OPENAI_API_KEY" if str(error).startswith("HTTP 401") else ""
            raise UserError(f"cannot list the models of {self._shown_url}: {error}{hint}") from None
        if len(models) != 1:
            names = ", ".join(models[:5]) or "no model"
            raise UserError(f"{self._shown_url} serves {names}: choose one with --model")
        return models[0]

    async def ask(self, route: str, body: dict[str, Any]) -> Reply:
        response = await self._call(route, body, _Response)
        choice = response.choices[0] if response.choices else _Choice()
        prompt_tokens = response.usage.prompt_tokens if response.usage else None
        if choice.finish_reason in ("error", "abort"):
            raise RequestFailed(f"the engine ended the request with `{choice.finish_reason}`")
        if route == COMPLETIONS:
            return _prompt_logprobs(choice, prompt_tokens)
        if choice.message is None:
            raise RequestFailed("the response has no message")
        text = choice.message.content or ""
        if len(self._key) >= _SHORTEST_SECRET:
            text = self._hide_key(text)
        return Reply(text=text, finish_reason=choice.finish_reason, prompt_tokens=prompt_tokens)
