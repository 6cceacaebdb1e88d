"""Two pairs behind real vllm-router, which is started with the command in docs/scaling.md."""

import asyncio
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest

from tests.deploy.fleet import running_router
from tests.deploy.programs import eventually
from tests.deploy.traffic import CHAT, Script, ask, ask_at_once, new_client, scripted_engine
from tests.support.proxy import proxy_in_a_thread

pytestmark = pytest.mark.slow


@pytest.fixture
def pairs(tmp_path):
    with ExitStack() as stack:
        engines = [stack.enter_context(scripted_engine()) for _ in range(2)]
        proxies = [stack.enter_context(proxy_in_a_thread(engine.url)) for engine in engines]
        url = stack.enter_context(running_router(tmp_path, proxies))
        yield SimpleNamespace(engines=engines, proxies=proxies, url=url, stack=stack)


def summed(proxies, name, **labels):
    return sum(proxy.metric(name, **labels) for proxy in proxies)


def generations(engine):
    return [call for call in engine.calls if call.target == CHAT]


def test_no_request_is_lost_and_the_summed_counts_are_the_clients(pairs):
    scripts = [Script(1 + 40 * n, 2 + n % 9, ttft_s=0.2, tpot_s=0.01) for n in range(200)]
    answers = ask_at_once([(pairs.url, script) for script in scripts])

    assert all(answer.is_whole for answer in answers)
    assert [answer.chunks for answer in answers] == [script.output_tokens for script in scripts]
    served = [proxy.metric("requests_total", outcome="ok") for proxy in pairs.proxies]
    assert min(served) > 20
    assert sum(served) == summed(pairs.proxies, "requests_total") == len(scripts)
    assert summed(pairs.proxies, "output_tokens_total") == sum(each.chunks for each in answers)
    assert summed(pairs.proxies, "prompt_tokens_total") == sum(s.prompt_tokens for s in scripts)


async def test_the_pairs_restart_in_turn_under_load_and_no_request_is_lost(pairs):
    answers, done = [], asyncio.Event()

    async def keep_asking(client):
        while not done.is_set():
            answers.append(await ask(client, pairs.url, Script(output_tokens=10, tpot_s=0.1)))

    def restart(engine, old):
        eventually(lambda: old.metric("requests_in_flight"), "an open stream")
        old.process.terminate()
        assert old.process.wait(60) == 0
        new = pairs.stack.enter_context(proxy_in_a_thread(engine.url, "--port", old.port))
        eventually(lambda: new.metric("requests_total", outcome="ok"), "the pair's return")

    async with new_client() as client:
        asking = [asyncio.create_task(keep_asking(client)) for _ in range(8)]
        try:
            for pair in zip(pairs.engines, pairs.proxies, strict=True):
                await asyncio.to_thread(restart, *pair)
        finally:
            done.set()
            await asyncio.gather(*asking)

    assert all(answer.is_whole and answer.chunks == 10 for answer in answers)
    assert sum(len(generations(each)) for each in pairs.engines) == len(answers)


def test_requests_go_around_a_dead_engine_although_it_looks_the_less_loaded(pairs):
    endless = {"json": Script(output_tokens=10_000, tpot_s=0.05).request, "timeout": 60}
    with httpx.stream("POST", pairs.url + CHAT, trust_env=False, **endless):
        (idle,) = (engine for engine in pairs.engines if not generations(engine))
        idle.stop()
        answers = [ask_at_once([(pairs.url, Script())])[0] for _ in range(10)]
        assert [answer.is_whole for answer in answers] == [True] * 10
        assert summed(pairs.proxies, "requests_total", outcome="ok") == 10
        assert summed(pairs.proxies, "requests_total", outcome="engine_error") > 0


def test_careless_clients_take_no_pair_out(pairs):
    refusals = ask_at_once([(pairs.url, Script(fault="refuse"))] * 30)
    assert {answer.status for answer in refusals} == {400}
    assert all(answer.is_whole for answer in ask_at_once([(pairs.url, Script(ttft_s=1))] * 20))
    assert all(proxy.metric("requests_total", outcome="ok") for proxy in pairs.proxies)


def test_a_cut_stream_is_not_passed_off_as_whole(pairs):
    request = Script(fault="cut").request
    reply = httpx.post(pairs.url + CHAT, json=request, trust_env=False, timeout=60)
    assert '"error"' in reply.text.split("data: ")[-1]
    assert summed(pairs.proxies, "requests_total", outcome="truncated") == 1


def test_the_key_the_ids_and_a_hang_up_cross_the_router(pairs):
    headers = {
        "authorization": "Bearer key",
        "x-request-id": "mine",
        "traceparent": f"00-{'1' * 32}-{'2' * 16}-01",
    }
    request = Script(output_tokens=10_000, tpot_s=0.05).request | {"return_token_ids": True}
    options = {"json": request, "headers": headers, "trust_env": False, "timeout": 60}
    with httpx.stream("POST", pairs.url + CHAT, **options) as reply:
        assert '"prompt_token_ids":[0,1,2]' in next(reply.iter_lines())

    (call,) = (call for engine in pairs.engines for call in generations(engine))
    assert headers.items() <= call.headers.items()
    eventually(lambda: call.was_aborted, "the engine to be told")
    eventually(lambda: summed(pairs.proxies, "requests_total", outcome="cancelled"), "the count")


async def test_the_counts_are_those_of_real_vllm(real_engine, tmp_path):
    from openai import AsyncOpenAI

    async def usage(client, length):
        stream = await client.chat.completions.create(
            model=real_engine.model,
            messages=[{"role": "user", "content": "Count. " * length}],
            max_tokens=length,
            stream=True,
            stream_options={"include_usage": True},
        )
        return [chunk async for chunk in stream][-1].usage

    with (
        proxy_in_a_thread(real_engine.url) as first,
        proxy_in_a_thread(real_engine.url) as second,
        running_router(tmp_path, proxies := [first, second]) as url,
    ):
        options = {"api_key": "none", "max_retries": 0, "http_client": new_client()}
        async with AsyncOpenAI(base_url=f"{url}/v1", **options) as client:
            assert real_engine.model in {model.id async for model in client.models.list()}
            usages = await asyncio.gather(*(usage(client, length) for length in range(2, 10)))

        assert all(proxy.metric("requests_total", outcome="ok") for proxy in proxies)
        assert summed(proxies, "counted_requests_total", source="ids") == len(usages)
        assert summed(proxies, "prompt_tokens_total") == sum(u.prompt_tokens for u in usages)
        assert summed(proxies, "output_tokens_total") == sum(u.completion_tokens for u in usages)
