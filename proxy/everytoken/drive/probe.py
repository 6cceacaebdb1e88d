"""Asks a running engine what it can tell the proxy, with a few small requests."""

import contextlib
import json
import re
import time
from collections.abc import Iterator
from typing import Any

import httpx
import msgspec
from prometheus_client.parser import text_string_to_metric_families

from everytoken import __version__
from everytoken.errors import UserError
from everytoken.launch.vllm_options import LATEST, options_of
from everytoken.relay import steps
from everytoken.relay.settings import Upstream
from everytoken.store.steps import Frame
from everytoken.wire.dialects import recognise
from everytoken.wire.reading import Json, count_in, list_in, object_in, queue_s_in, text_in
from everytoken.wire.request import CHAT, COMPLETIONS

_TIMEOUT = httpx.Timeout(120, connect=10)
_OUTPUT_TOKENS = 4
# Only whole blocks are cached, and Qwen3.5's hold about 800 tokens, or 1,600 in an 8-bit cache.
_CACHEABLE_TOKENS = 2000
_TEMPLATE_TOKENS = 200  # room for what a chat template adds
_STEPS_WAIT_S = 30.0
_MAX_TROUBLE = 400  # characters
_DETAILS = "--enable-prompt-tokens-details"
_PER_REQUEST = "--enable-per-request-metrics"
_NO_FLAG = "no flag is known that adds it to this engine"


class Feature(msgspec.Struct):
    given: bool
    advice: str | None = None  # how to get it, or what holds though it is given


class Report(msgspec.Struct, kw_only=True):
    """What could not be learnt is null."""

    url: str
    answers: bool = False  # whether it generated tokens
    trouble: str | None = None
    engine: str | None = None
    version: str | None = None
    model: str | None = None
    route: str | None = None
    token_ids: Feature | None = None
    cached_tokens: Feature | None = None
    queue_time: Feature | None = None
    steps: Feature | None = None


class _Answer(msgspec.Struct):
    has_ids: bool = False
    cached_tokens: int | None = None
    queue_s: float | None = None


class _NoAnswer(Exception):
    """The message says why."""


class _Refused(_NoAnswer):
    """Another form of the request may yet be served."""


def probe(
    upstream: Upstream, *, model: str | None, api_key: str | None, steps_key: str | None
) -> Report:
    report = Report(url=upstream.name)
    key = {"authorization": f"Bearer {api_key}"} if api_key else {}
    with httpx.Client(
        base_url=upstream.url,
        headers={"user-agent": f"everytoken/{__version__}", **key},
        timeout=_TIMEOUT,
        transport=httpx.HTTPTransport(uds=upstream.socket_path),  # direct, as the proxy goes
    ) as client:
        try:
            prober = _Prober(client, report)
            prober.run(model)
            report.steps = prober.steps(steps_key)
        except (_NoAnswer, httpx.HTTPError) as error:
            report.trouble = str(error) or type(error).__name__
    if api_key and report.trouble:  # some gateways quote the request's headers
        report.trouble = report.trouble.replace(api_key, "[key]")
    report.trouble = report.trouble and report.trouble[:_MAX_TROUBLE]
    return report


class _Prober:
    def __init__(self, client: httpx.Client, report: Report) -> None:
        self._client = client
        self._report = report
        self._asks_for_ids = True

    def run(self, model: str | None) -> None:
        report = self._report
        report.version = text_in(self._get_json("/version").get("version"))
        listed = [
            object_in(each) for each in list_in(self._get_json("/v1/models").get("data")) or ()
        ]
        entry = next((each for each in listed if model in (None, each.get("id"))), {})
        report.model = model or text_in(entry.get("id"))
        report.engine = text_in((entry or next(iter(listed), {})).get("owned_by"))
        if report.model is None:
            raise _NoAnswer("/v1/models lists no model. If this is an engine, give --model")
        answer = self._first_answer()
        report.answers = True
        report.token_ids = Feature(answer.has_ids, None if answer.has_ids else self._for_ids())
        has_queue = answer.queue_s is not None
        report.queue_time = Feature(has_queue, None if has_queue else self._for_queue_time())
        report.cached_tokens = self._cached_tokens(answer, count_in(entry.get("max_model_len")))

    def steps(self, key: str | None) -> Feature:
        """Given only if a request of our own is found in them, or a proxy says that it has them."""
        if (told := self._steps_of_a_proxy()) is not None:
            return told
        if key is None:
            how = f"give the engine, the proxy and this command one secret as {steps.VARIABLE}"
            return Feature(
                False, how if self._is_vllm else "the plugin does not run in this engine"
            )
        try:
            cursors = {frame.run: frame.next for frame in self._poll(key, {})}
            self._client.headers[steps.TAG_HEADER.decode()] = str(tag := steps.new_tag())
            self._ask("Say hi.")
            deadline_s = time.monotonic() + _STEPS_WAIT_S
            while time.monotonic() < deadline_s:
                frames = self._poll(key, cursors)
                if any(stay.tag == tag for frame in frames for stay in frame.stays):
                    return Feature(True)
                cursors = {frame.run: frame.next for frame in frames}
                if not any(frame.has_more or tag in frame.present for frame in frames):
                    break
                time.sleep(0.05)
        except (steps.NoStepsError, _NoAnswer, httpx.HTTPError) as error:
            return Feature(False, str(error)[:_MAX_TROUBLE] or type(error).__name__)
        return Feature(False, "they lack our request: look for a balancer, or a dropped header")

    def _steps_of_a_proxy(self) -> Feature | None:
        """None if this is no everytoken proxy. One does not forward the engine's steps."""
        with contextlib.suppress(httpx.HTTPError):
            metrics = self._client.get("/metrics").text.splitlines()
            if "everytoken_steps_up 1.0" in metrics:
                return Feature(True, "as the everytoken proxy at this address reports")
            if any(line.startswith("everytoken_engine_up ") for line in metrics):
                return Feature(
                    False, "this everytoken proxy gets none. To see why, give its engine's address"
                )
        return None

    def _poll(self, key: str, cursors: dict[str, int]) -> list[Frame]:
        request = steps.poll_request(self._client, key, cursors=cursors, since_s=0.0)
        return steps.frames_in(self._client.send(request))

    def _get_json(self, path: str) -> Json:
        response = self._client.get(path)
        if path.startswith("/v1"):
            _require_key(response)
        with contextlib.suppress(ValueError):
            return object_in(response.json()) if response.is_success else {}
        return {}

    def _first_answer(self) -> _Answer:
        """A base model has no chat, and some engines refuse to be asked for ids."""
        refusals = []
        for route in (CHAT, COMPLETIONS):
            for asks_for_ids in (True, False):
                self._report.route, self._asks_for_ids = route, asks_for_ids
                try:
                    return self._ask("Say hi.")
                except _Refused as refusal:
                    refusals.append(refusal)
        self._report.route = None
        raise refusals[0]

    def _ask(self, prompt: str) -> _Answer:
        route = str(self._report.route)
        body: dict[str, Any] = {"model": self._report.model, "max_tokens": _OUTPUT_TOKENS}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        body |= {"return_token_ids": True} if self._asks_for_ids else {}
        chat = {"messages": [{"role": "user", "content": prompt}]}
        response = self._client.post(
            route, json=body | (chat if route == CHAT else {"prompt": prompt})
        )
        _require_key(response)
        if not response.is_success:
            kind = _Refused if response.is_client_error else _NoAnswer
            raise kind(f"{route} answers {response.status_code}: {response.text}")
        return _read_answer(route, _events(response.content))

    def _cached_tokens(self, answer: _Answer, context_tokens: int | None) -> Feature:
        """vLLM 0.18.1 leaves the count out when it is 0, so only a repeated prompt shows it."""
        is_cache_off = self._cache_settings().get("enable_prefix_caching") == "False"
        if answer.cached_tokens is not None:
            return Feature(
                True, "always 0 without --enable-prefix-caching" if is_cache_off else None
            )
        if is_cache_off:
            return Feature(False, f"start vLLM with --enable-prefix-caching {_DETAILS}")
        room = (context_tokens or 2 * _CACHEABLE_TOKENS) - _TEMPLATE_TOKENS
        prompt = "the " * max(1, min(_CACHEABLE_TOKENS, room))
        try:
            self._ask(prompt)
            if self._ask(prompt).cached_tokens is not None:
                return Feature(True)
        except (_NoAnswer, httpx.HTTPError):
            return Feature(False, "a longer prompt, sent to try the cache, got no answer")
        if self._report.engine == "sglang":
            return Feature(False, "start SGLang with --enable-cache-report")
        return Feature(False, f"start vLLM with {_DETAILS}" if self._is_vllm else _NO_FLAG)

    def _cache_settings(self) -> dict[str, str]:
        with contextlib.suppress(httpx.HTTPError, ValueError):
            lines = re.findall(
                r"(?m)^vllm:cache_config_info.*\n", self._client.get("/metrics").text
            )
            for family in text_string_to_metric_families("".join(lines)):
                return dict(family.samples[0].labels)
        return {}

    @property
    def _is_vllm(self) -> bool:
        return self._report.engine == "vllm"

    def _for_ids(self) -> str:
        way = "upgrade vLLM, or look for a gateway that drops them" if self._is_vllm else _NO_FLAG
        return f"{way}. The proxy then counts tokens from usage"

    def _for_queue_time(self) -> str:
        if not self._is_vllm:
            return _NO_FLAG
        version = self._report.version
        if version is None or _PER_REQUEST.removeprefix("--") in options_of(version).names:
            return f"start vLLM with {_PER_REQUEST}"
        return f"upgrade to vLLM {LATEST.version}, and start it with {_PER_REQUEST}"


def _require_key(response: httpx.Response) -> None:
    if response.status_code in (401, 403):
        fix = "is refused" if "authorization" in response.request.headers else "is not set"
        raise UserError(
            f"the engine wants a key ({response.status_code}), and OPENAI_API_KEY {fix}"
        )


def _events(stream: bytes) -> Iterator[Json]:
    for line in stream.splitlines():
        if line.startswith(b"data:"):
            with contextlib.suppress(ValueError):
                yield object_in(json.loads(line[5:]))


def _read_answer(route: str, events: Iterator[Json]) -> _Answer:
    answer, has_finished = _Answer(), False
    for event in events:
        if error := event.get("error"):
            raise _NoAnswer(f"{route} fails in mid-stream: {error}")
        choices = [object_in(each) for each in list_in(event.get("choices")) or ()]
        dialect = recognise(event, choices)
        for piece in (dialect.piece(event, choice, echo=False) for choice in choices):
            answer.has_ids |= bool(piece.ids and piece.ids.tokens)
            has_finished |= piece.finish_reason is not None
        if (usage := dialect.usage(event, streamed=True)) and usage.cached_tokens is not None:
            answer.cached_tokens = usage.cached_tokens
        if (queue_s := queue_s_in(event)) is not None:
            answer.queue_s = queue_s
    if not has_finished:
        raise _NoAnswer(f"{route} answers 200, but with no finished stream of tokens")
    return answer
