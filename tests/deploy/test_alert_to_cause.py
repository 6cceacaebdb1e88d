"""From an alert to the culprit: two replicas behind real vllm-router, and real Prometheus.

The rules' waits are cut to a second. With UNHURRIED=1 they are as shipped, which takes 3 minutes.
"""

import asyncio
import itertools
import json
import os
import shlex
from contextlib import ExitStack

import pytest

from tests.deploy.fleet import instance, running_prometheus, running_router
from tests.deploy.programs import ROOT, VENV_BIN, eventually, output
from tests.deploy.traffic import CHAT, MODEL, new_client
from tests.support.fake_engine import DONE, FakeEngine, role, token
from tests.support.proxy import running_proxy

pytestmark = pytest.mark.slow

STEP_S, PROMPT_TOKEN_S, ANSWER_TOKENS = 0.02, 1e-4, 20
CHATS, AGENTS = 24, 4
LIMITS = ("--slo-ttft", 2, "--slo-tpot", 0.1)


class OneCard:
    """An engine that makes no token while it reads a prompt. A character is a token."""

    def __init__(self):
        self._card = asyncio.Lock()

    async def _step(self):
        await asyncio.sleep(STEP_S)
        async with self._card:
            pass

    async def __call__(self, call):
        if call.method != "POST":
            return await call.reply(status=200 if call.target == "/health" else 404)
        prompt = range(len(call.json["messages"][0]["content"]))
        tokens = call.json["max_tokens"]
        await self._step()
        async with self._card:
            await asyncio.sleep(len(prompt) * PROMPT_TOKEN_S)
        if not call.json["stream"]:
            for _ in range(tokens - 1):
                await self._step()
            choice = {"index": 0, "message": {"content": "a"}, "finish_reason": "length"}
            usage = {"prompt_tokens": len(prompt), "completion_tokens": tokens}
            return await call.reply({"model": MODEL, "choices": [choice], "usage": usage})
        await call.start()
        await call.send(role(prompt, model=MODEL))
        for _ in range(tokens - 1):
            await call.send(token("a", model=MODEL))
            await self._step()
        await call.send(token("a", finish="length", model=MODEL), DONE)
        await call.end()


async def keep_asking(
    client, url, tenant, *, size=20, tokens=ANSWER_TOKENS, stream=True, pause_s=0
):
    request = {"model": MODEL, "user": tenant, "stream": stream, "max_tokens": tokens}
    for number in itertools.count():
        messages = [{"role": "user", "content": str(number).ljust(size)}]
        (await client.post(url + CHAT, json=request | {"messages": messages})).raise_for_status()
        await asyncio.sleep(pause_s)


def firing(prometheus):
    return {
        (
            each["labels"]["alertname"],
            each["labels"].get("tenant"),
            each["labels"]["instance"],
        ): each["annotations"]
        for each in prometheus.get("alerts")["alerts"]
        if each["state"] == "firing"
    }


def chats_lead_in_misses(prometheus, replica):
    counter = f'everytoken_tenant_slo_requests_total{{result="missed", instance="{replica}"}}'
    missed = prometheus.values(counter, by="tenant")
    return missed.pop("chat", 0) - max(missed.values(), default=0)


def alerts_once_chat_suffers_most(prometheus, replica, wanted):
    """The router deals clients out at random, so at first another tenant may truly miss most."""
    eventually(lambda: wanted <= firing(prometheus).keys(), "the alerts", 400)
    eventually(lambda: chats_lead_in_misses(prometheus, replica) > 2 * AGENTS, "chat's lead", 400)
    prometheus.wait_for_rules("everytoken-slo")
    return firing(prometheus)


async def test_an_alert_names_the_replica_and_the_victim_and_its_command_the_culprit(tmp_path):
    with ExitStack() as stack:
        engines = [stack.enter_context(FakeEngine(OneCard(), models=[MODEL])) for _ in range(2)]
        flags = (*LIMITS, "--tenant", "user", "--metrics-port", 0, "--trace-dir")
        _, harmed = proxies = [
            stack.enter_context(running_proxy(engine.url, *flags, tmp_path / f"runs {number}"))
            for number, engine in enumerate(engines)
        ]
        router = stack.enter_context(running_router(tmp_path, proxies))
        is_hurried = not os.environ.get("UNHURRIED")
        prometheus = stack.enter_context(
            running_prometheus(tmp_path / "prometheus", proxies, hurried=is_hurried)
        )
        replica = instance(harmed)
        wanted = {
            ("EverytokenSloBurnFast", None, replica),
            ("EverytokenTenantSloBurn", "chat", replica),
            ("EverytokenTenantSloBurn", "agent", replica),
        }

        async with new_client() as client:
            asking = [keep_asking(client, router, "chat") for _ in range(CHATS)]
            asking += [keep_asking(client, router, "agent", stream=False) for _ in range(AGENTS)]
            tasks = [asyncio.create_task(each) for each in asking]
            try:
                await asyncio.to_thread(prometheus.wait_for_scrapes, 2, targets=2)
                assert firing(prometheus) == {}
                batch = keep_asking(client, harmed.url, "batch", size=45_000, tokens=2, pause_s=0.2)
                tasks.append(asyncio.create_task(batch))
                alerts = await asyncio.to_thread(
                    alerts_once_chat_suffers_most, prometheus, replica, wanted
                )
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

        assert all(task.cancelled() for task in tasks)
        assert {where for _, _, where in alerts} == {replica}
        alert = alerts["EverytokenSloBurnFast", None, replica]
        assert alert["worst_tenant"] == "chat"
        name, *arguments = shlex.split(alert["command"])
        as_written = f"proxy {alert['command']}".replace(f"'{tmp_path}/runs 1'", "/traces")
        assert as_written in (ROOT / alert["runbook_url"].partition("#")[0]).read_text()
        told = output(VENV_BIN / name, *arguments)
        tenants = json.loads(output(VENV_BIN / name, *arguments, "--json"))["tenants"]
        print(alerts, told, sep="\n")
        assert "batch" in told
        assert max(tenants, key=lambda each: each["caused_s"])["tenant"] == "batch"
        assert max(tenants, key=lambda each: each["suffered_s"])["tenant"] == "chat"
