"""The scripted engine, and the traffic that is sent to it."""

import asyncio
import copy
import itertools
import json
import random
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from benchmarks.mutations import spelling
from benchmarks.mutations.reply import Ask, Call, Reply
from everytoken.wire.errors import Opening, error_body, error_events
from everytoken.wire.request import CHAT, COMPLETIONS, MESSAGES, RESPONSES

GROUP = 20  # requests
TOOLS = ("read_file", "write_file", "search")
_TURNS, _MAX_TOKENS, _DRIFT = 5, 200, 0.15
_WORDS = ["".join(letters) for letters in itertools.product("bdfgklmnprst", "aeiou", repeat=2)]
_WEIGHTS = list(itertools.accumulate(1 / rank**1.2 for rank in range(1, len(_WORDS) + 1)))
_MARK = re.compile(rb"request (\d+) of session (\d+), turn (\d+)")


class Case(NamedTuple):
    traffic: str  # chat: lone requests. agents: sessions, with tools where the route has them
    route: str
    stream: bool
    scope: str  # all: every request is so, and mutated. group: only 20 among streamed chat

    def __str__(self) -> str:
        return (
            f"{self.traffic}, {self.route}, {'streamed' if self.stream else 'whole'}, {self.scope}"
        )

    @property
    def has_tools(self) -> bool:
        return self.traffic == "agents" and self.route != COMPLETIONS

    @property
    def has_ids(self) -> bool:
        return self.route in (CHAT, COMPLETIONS)

    @property
    def requests(self) -> int:
        return 3 * GROUP if self.scope == "all" else 12 * GROUP

    def holds(self, number: int) -> bool:
        """Whether a request is of the mutated kind. A group's sessions are spread over the run."""
        session = number // (_TURNS if self.traffic == "agents" else 1)
        stretch, place = divmod(session, every := self.requests // GROUP)
        return self.scope == "all" or place == stretch % every


def words(chance: random.Random, count: int) -> list[str]:
    """Tokens with the frequencies of language: a few common ones, and many rare."""
    return [f" {word}" for word in chance.choices(_WORDS, cum_weights=_WEIGHTS, k=count)]


def sound(ask: Ask, *, seed: str = "") -> Reply:
    """What the model says when all is well. Another `seed` is another sample of it."""
    chance = ask.random(seed)
    reply = Reply(prompt_tokens=ask.prompt_tokens, text=words(chance, chance.randint(24, 48)))
    reply.cached_tokens = ask.prompt_tokens * 3 // 4 if ask.turn else 0
    if ask.route != COMPLETIONS and ask.number % 3 == 0:
        reply.reasoning = words(chance, chance.randint(8, 16))
    if ask.tools and ask.turn < _TURNS - 1:
        reply.text, reply.finish = reply.text[:8], "tool_calls"
        for place in range(1 + ask.turn % 2):
            name = ask.random(f"tool {place}").choice(ask.tools)
            path = "/".join(word.strip() for word in words(chance, 4))
            reply.calls.append(Call(name, json.dumps({"path": path, "lines": ask.number})))
    return reply


def _drift(ask: Ask, reply: Reply) -> None:
    """As any new engine does: some answers part from the old ones halfway."""
    if (chance := ask.random("drift")).random() < _DRIFT:
        kept = len(reply.text) // 2
        reply.text[kept:] = words(chance, kept + chance.randint(-2, 2))


def _tool(name: str, route: str) -> dict[str, Any]:
    schema = {"type": "object", "required": ["path"]}
    if route == MESSAGES:
        return {"name": name, "input_schema": schema}
    function = {"name": name, "parameters": schema}
    return {"type": "function", **({"function": function} if route == CHAT else function)}


def sessions(case: Case, temperature: float) -> Iterator[list[tuple[str, dict[str, str], bytes]]]:
    """Each session's requests, as their routes, headers and bodies."""
    turns = _TURNS if case.traffic == "agents" else 1
    for session in range(case.requests // turns):
        is_held = case.holds(session * turns)
        route, stream = (case.route, case.stream) if is_held else (CHAT, True)
        # A group that is sent as all the rest are is a tenant.
        headers = {"x-team": "small" if is_held and (route, stream) == (CHAT, True) else "main"}
        if turns > 1:
            headers["x-session-id"] = f"session-{session}"
        requests = []
        for turn in range(turns):
            text = f"request {session * turns + turn} of session {session}, turn {turn}"
            body: dict[str, Any] = {"model": spelling.MODEL, "stream": stream}
            body["temperature"] = temperature
            body["max_output_tokens" if route == RESPONSES else "max_tokens"] = _MAX_TOKENS
            if route in (CHAT, MESSAGES):
                body["messages"] = [{"role": "user", "content": text}]
            else:
                body["input" if route == RESPONSES else "prompt"] = text
            if turns > 1 and route != COMPLETIONS:
                body["tools"] = [_tool(name, route) for name in TOOLS]
            requests.append((route, headers, json.dumps(body).encode()))
        yield requests


class Script:
    """The handler of a `FakeEngine`. Without `is_candidate` it is the baseline's engine."""

    def __init__(
        self,
        case: Case,
        mutate: Callable[[Ask, Reply], None] | None = None,
        *,
        is_candidate: bool = False,
    ) -> None:
        self._case, self._mutate, self._is_candidate = case, mutate, is_candidate
        self.changed = 0  # replies

    def _reply(self, call: Any) -> Reply:
        body, mark = call.json, _MARK.search(call.body)
        assert mark, "a request of a shape, or of other traffic"
        number, session, turn = map(int, mark.groups())
        ask = Ask(
            route=call.target,
            stream=body["stream"],
            number=number,
            session=session,
            turn=turn,
            tools=TOOLS if "tools" in body else (),
            prompt_tokens=200 + 7 * (session % 30) + 150 * turn,
            max_tokens=_MAX_TOKENS,
        )
        reply = sound(ask, seed="again" if self._is_candidate and body["temperature"] else "")
        if self._is_candidate:
            _drift(ask, reply)
        if self._mutate and self._case.holds(number):
            before = copy.deepcopy(reply)
            self._mutate(ask, reply)
            self.changed += reply != before
        return reply

    async def __call__(self, call: Any) -> None:
        reply, route, body = self._reply(call), call.target, call.json
        await asyncio.sleep(reply.first_token_s)
        if reply.status != 200:
            return await call.reply(error_body(route, reply.status, "no"), reply.status)
        chunks = spelling.chunks(reply, route, body)
        waits_s = [
            reply.token_s * bool(at) + reply.pauses_s.get(at, 0) for at in range(len(chunks))
        ]
        if reply.breaks:
            chunks = chunks[: len(chunks) // 2]
        if reply.is_buffered or not body["stream"]:
            await asyncio.sleep(sum(waits_s))
            waits_s = [0] * len(waits_s)
        if body["stream"]:
            await call.start()
            if not any(waits_s):  # one write spares the machine
                chunks = [b"".join(chunks)]
            for wait_s, chunk in zip(waits_s, chunks, strict=False):
                await asyncio.sleep(wait_s)
                await call.send(chunk)
        await self._end(call, reply)

    async def _end(self, call: Any, reply: Reply) -> None:
        route, body = call.target, call.json
        if reply.breaks == "silent":
            await asyncio.Event().wait()
        elif reply.breaks == "closed":
            call.die()
        elif body["stream"]:
            if reply.breaks:
                await call.send(error_events(route, 500, "no", Opening()))
            await call.end()
        else:
            try:
                whole = None if reply.breaks else spelling.whole(reply, route, body)
            except ValueError:
                whole = None
            await call.reply(whole or error_body(route, 500, "no"), 200 if whole else 500)
