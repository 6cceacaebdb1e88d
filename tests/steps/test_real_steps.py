"""The recorder in real vLLM, behind the proxy."""

import asyncio

import httpx
import pytest
from pytest import approx

from everytoken import traces
from everytoken.store.frames import read_frames
from everytoken.store.ranks import ranks_in
from tests.support.command import everytoken
from tests.support.proxy import running_proxy

pytestmark = pytest.mark.both_vllms
KEY = {"EVERYTOKEN_STEPS_KEY": "tests"}


def bodies(text):
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 4}
    return {
        "chat/completions": {**chat, "n": 2},
        "completions": {"prompt": [text, "Two"], "max_tokens": 4},
        "responses": {"input": text, "max_output_tokens": 4},
        "messages": chat,
    }


async def test_every_route_is_joined_to_its_steps(real_engine, tmp_path, monkeypatch):
    text = f"{tmp_path.name} {'word ' * 300}"
    with running_proxy(real_engine.url, "--trace-dir", tmp_path, env=KEY) as proxy:
        async with httpx.AsyncClient(trust_env=False, timeout=300) as client:

            async def ask(url, route, body):
                answer = await client.post(f"{url}/v1/{route}", json={"model": "m", **body})
                return answer.raise_for_status().text

            await ask(real_engine.url, "chat/completions", bodies(text)["messages"])
            answers = await asyncio.gather(
                *(
                    ask(proxy.url, route, {**body, "stream": stream})
                    for route, body in bodies(text).items()
                    for stream in (False, True)
                )
            )
    found = list(traces.read(tmp_path))
    assert not [each for each in found for answer in answers if str(each.steps_tag) in answer]
    assert len(found) == 8 and all(each.engine_s > 0 for each in found)
    frames = [frame for _, frame in read_frames(tmp_path.glob("*.steps"), warnings=[])]
    (rank,) = ranks_in(frames, warnings=[])
    bypassed, *stays = sorted(rank.stays, key=lambda stay: stay["number"])
    assert (bypassed["tag"], len(stays)) == (0, 12)
    busy_s = rank.steps["seconds"].sum()
    assert sum(each.engine_s for each in found) + bypassed["engine_s"] == approx(busy_s, rel=1e-3)
    read = rank.stays["prompt_tokens"] - rank.stays["cached_tokens"]
    assert rank.reads["tokens"].sum() == read.sum()
    for each in found:  # two prompts add up, and two choices share one
        hits = [stay["cached_tokens"] for stay in stays if stay["tag"] == each.steps_tag]
        assert each.cached_tokens == (sum if each.endpoint == "/v1/completions" else min)(hits)
    assert any(each.cached_tokens for each in found)

    assert everytoken("report", tmp_path, "--json").json["bypassed_s"] == bypassed["engine_s"]
    told = everytoken("explain", tmp_path, "--json").json
    assert told["told_count"] == 8 and not any(each["inferred"] for each in told["requests"])
    assert "hit" in {each["cache"]["cause"] for each in told["requests"]}
    assert "GET /everytoken/steps" not in real_engine.log()
    monkeypatch.setenv(*next(iter(KEY.items())))
    assert "steps          yes\n" in everytoken("doctor", "--upstream", real_engine.url).out
