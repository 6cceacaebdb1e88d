"""Runs a plan against an endpoint, and leaves the predictions and the result in a folder."""

import asyncio
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import msgspec

from everytoken.drive.accuracy.endpoint import (
    CHAT,
    COMPLETIONS,
    Client,
    Endpoint,
    Reply,
    RequestFailed,
)
from everytoken.drive.accuracy.journal import Journal
from everytoken.drive.accuracy.plan import Plan
from everytoken.drive.accuracy.tasks import (
    TASKS,
    Answer,
    GeneratedSample,
    Sample,
    digest,
    score_answers,
)
from everytoken.files import indented_json, write_file
from everytoken.store.accuracy import FILE_NAME, AccuracyResult, Perplexity

_PERPLEXITY = "perplexity"
_LARGEST_EXPONENT = 700  # of a float


class Watcher:
    """Hears how a measurement goes. This one says nothing."""

    def planned(self, name: str, total: int, reused: int) -> None:
        """`reused` of a task's requests were answered by an earlier run."""

    def ended(self, name: str, error: str | None) -> None:
        """One request was answered, or failed."""


class _Request(NamedTuple):
    name: str
    route: str
    body: dict[str, Any]
    key: str


def _requests(plan: Plan, model: str, extra_body: dict[str, Any]) -> dict[str, list[_Request]]:
    def request(name: str, route: str, **fields: Any) -> _Request:
        body = {**fields, "model": model, "temperature": 0, "stream": False}
        return _Request(name, route, body, digest(body))

    requests = {}
    for name, samples in plan.samples.items():
        settings = {"max_tokens": samples[0].max_tokens(TASKS[name]), **extra_body}
        chats = ([{"role": "user", "content": sample.prompt}] for sample in samples)
        requests[name] = [request(name, CHAT, **settings, messages=chat) for chat in chats]
    if plan.windows:
        requests[_PERPLEXITY] = [
            request(_PERPLEXITY, COMPLETIONS, prompt=text, echo=True, logprobs=1, max_tokens=1)
            for text in plan.windows
        ]
    return requests


async def _collect(
    endpoint: Endpoint, plan: Plan, out: Path, watcher: Watcher
) -> tuple[str, dict[str, list[Reply | str]]]:
    """The model, and each request's reply or the cause of its failure."""
    client = Client(endpoint)
    errors: dict[str, str] = {}

    async def work(queue: Iterator[_Request]) -> None:
        for request in queue:
            try:
                journal.add(request.key, await client.ask(request.route, request.body))
                watcher.ended(request.name, None)
            except RequestFailed as error:
                errors[request.key] = str(error)
                watcher.ended(request.name, str(error))

    async with client.http:
        model = endpoint.model or await client.served_model()
        journal = Journal(out)
        requests = _requests(plan, model, endpoint.extra_body)
        waiting: list[_Request] = []
        for name, listed in requests.items():
            unanswered = [request for request in listed if request.key not in journal.replies]
            watcher.planned(name, len(listed), len(listed) - len(unanswered))
            waiting += unanswered
        queue = iter(waiting)
        await asyncio.gather(*(work(queue) for _ in range(endpoint.concurrency)))
    return model, {
        name: [journal.replies.get(request.key) or errors[request.key] for request in listed]
        for name, listed in requests.items()
    }


def _answer(sample: Sample, reply: Reply | str) -> Answer:
    generated = isinstance(sample, GeneratedSample)
    answer = Answer(prediction=None, gold=sample.gold, metric=sample.metric, generated=generated)
    if isinstance(reply, str):
        answer.error = reply
    else:
        answer.prediction, answer.finish_reason = reply.text, reply.finish_reason
        answer.prompt_tokens = reply.prompt_tokens
    return answer


def _perplexity(windows: list[str], replies: list[Reply | str]) -> Perplexity:
    errors = Counter(reply for reply in replies if isinstance(reply, str))
    answered = [reply for reply in replies if isinstance(reply, Reply)]
    logprobs = [value for reply in answered for value in reply.logprobs]
    return Perplexity(
        value=None if errors else math.exp(min(-fmean(logprobs), _LARGEST_EXPONENT)),
        tokens=len(logprobs),
        text_hash=digest(windows),
        errors=dict(errors),
        top_tokens=[token for reply in answered for token in reply.top_tokens],
    )


def save_result(result: AccuracyResult, out: Path) -> None:
    write_file(out / FILE_NAME, indented_json(result))


def measure(
    endpoint: Endpoint, plan: Plan, out: Path, watcher: Watcher | None = None
) -> AccuracyResult:
    """Requests that `out` has a reply to are not sent again: each engine needs its own folder."""
    model, replies = asyncio.run(_collect(endpoint, plan, out, watcher or Watcher()))
    result = AccuracyResult(model=model)
    for name, samples in plan.samples.items():
        answers = list(map(_answer, samples, replies[name]))
        lines = msgspec.json.Encoder().encode_lines(answers)
        write_file(out / "predictions" / f"{name}.jsonl", lines)
        result.tasks[name] = score_answers(TASKS[name], answers)
    if plan.windows:
        result.perplexity = _perplexity(plan.windows, replies[_PERPLEXITY])
    save_result(result, out)
    return result
