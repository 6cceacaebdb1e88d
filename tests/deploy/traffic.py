"""An engine that does what each request's prompt says, and a client that counts what it gets."""

import asyncio
import contextlib
import json
import time
from dataclasses import asdict, dataclass

import httpx

from tests.support.fake_engine import DONE, FakeEngine, role, token

MODEL = "scripted"
CHAT = "/v1/chat/completions"


@dataclass(frozen=True)
class Script:
    prompt_tokens: int = 3
    output_tokens: int = 4  # the last one is silent
    ttft_s: float = 0.0
    tpot_s: float = 0.0
    fault: str | None = None  # refuse, crash, freeze, cut or garble

    @property
    def request(self):
        messages = [{"role": "user", "content": json.dumps(asdict(self))}]
        return {"model": MODEL, "stream": True, "messages": messages}


@dataclass(frozen=True)
class Answer:
    status: int
    is_whole: bool
    chunks: int


async def follow_script(call):
    if call.target.startswith("/everytoken/steps"):
        pacing = {"max_gap_s": 0.06, "steps": int(time.monotonic() * 10), "late_steps": 0}
        frame = {"schema": 1, "run": "a", "rank": 0, "places": 1, "now": 0, "next": 0}
        return await call.reply(json.dumps([frame | {"pacing": pacing}]).encode())
    if call.method != "POST":
        return await call.reply(status=200 if call.target == "/health" else 404)
    script = Script(**json.loads(call.json["messages"][0]["content"]))
    if status := {"refuse": 400, "crash": 500}.get(script.fault):
        return await call.reply({"error": {"message": "no", "code": status}}, status)
    if script.fault == "freeze":
        return await asyncio.sleep(script.ttft_s)
    await call.start()
    await call.send(role(range(script.prompt_tokens), model=MODEL))
    await asyncio.sleep(script.ttft_s)
    for _ in range(script.output_tokens - 1):
        await call.send(token("word", model=MODEL))
        await asyncio.sleep(script.tpot_s)
    if script.fault == "cut":
        return call.die()
    if script.fault == "garble":
        await call.send(b"data: {not json\n\n")
    await call.send(token("", [2], "stop", model=MODEL), DONE)
    await call.end()


def scripted_engine():
    return FakeEngine(follow_script, models=[MODEL])


def new_client():
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx.AsyncClient(trust_env=False, timeout=300, limits=limits)


async def ask(client, url, script):
    reply = await client.post(url + CHAT, json=script.request)
    is_whole = reply.content.endswith(token("", None, "stop", model=MODEL) + DONE)
    return Answer(reply.status_code, is_whole, reply.text.count('"delta"') - 1)


def abandon(url, count, *, after_s):
    """Unstreamed requests to a frozen engine, with nothing to bound their answers."""
    request = Script(ttft_s=2 * after_s, fault="freeze").request | {"stream": False}

    async def ask_and_leave(client):
        with contextlib.suppress(httpx.ReadTimeout):
            await client.post(url + CHAT, json=request, timeout=after_s)

    async def ask_all():
        async with new_client() as client:
            await asyncio.gather(*(ask_and_leave(client) for _ in range(count)))

    asyncio.run(ask_all())


def ask_at_once(requests):
    """`requests` are pairs of a URL and a script."""

    async def ask_all():
        async with new_client() as client:
            return await asyncio.gather(*(ask(client, *request) for request in requests))

    return asyncio.run(ask_all())
