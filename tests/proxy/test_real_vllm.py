"""Real vLLM on the CPU, with the real SDKs, through the proxy and directly."""

import json
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import anthropic
import httpx
import openai
import pytest

from everytoken.wire.request import CHAT, COMPLETIONS
from tests.proxy.recordings import ALL, steady
from tests.proxy.rig import Rig, eventually, pair, raw_request
from tests.support.real_engine import engine_environment, model_folder

HI = [{"role": "user", "content": "Say hi."}]
GREEDY = {"model": "m", "temperature": 0, "max_tokens": 8}
IM_START, END = 1, 2  # special tokens
FRACTION = re.compile(rb"-?\d+\.\d+(e-?\d+)?")  # logprobs vary in their last digits
WORDS = re.compile(rb'"(?:content|text|reasoning|arguments)":"((?:[^"\\]|\\.)*)"')

pytestmark = pytest.mark.both_vllms


def is_latest():
    return not version("vllm").startswith(("0.18", "0.21"))


@pytest.fixture(scope="module")
def shared_pair(real_engine):
    with pair(engine=real_engine) as running:
        yield running


@pytest.fixture
async def rig(shared_pair):
    async with Rig(*shared_pair) as running:
        yield running


def script(*ids):
    return {"vllm_xargs": {"script": ",".join(map(str, ids))}}


async def both(rig, path, body):
    direct = await rig.client.post(rig.engine.url + path, json=body)
    return direct, await rig.client.post(path, json=body)


CASES = {
    "chat": (CHAT, {"messages": HI}),
    "chat logprobs": (CHAT, {"messages": HI, "logprobs": True}),
    "chat stop": (CHAT, {"messages": HI, "stop": ["bc"], **script(81, 82, 83, 84)}),
    "chat echo": (CHAT, {"messages": HI, "echo": True, "add_generation_prompt": False}),
    "chat mistake": (CHAT, {"messages": HI, "max_tokens": "many"}),
    "chat of no model": (CHAT, {"messages": HI, "model": "nope"}),
    "completion": (COMPLETIONS, {"prompt": "The capital of France is"}),
    "completion echo": (COMPLETIONS, {"prompt": "One, two,", "echo": True, "logprobs": 0}),
}


def assert_same(relayed, direct):
    """The same bytes, or the same words where vLLM joined tokens for a reader that fell behind."""
    assert relayed.status_code == direct.status_code
    ours, theirs = (FRACTION.sub(b"0.0", steady(r.content)) for r in (relayed, direct))
    is_cut_alike = WORDS.findall(ours) == WORDS.findall(theirs)  # it may join both, at two places
    if is_cut_alike and ours.count(b"\n\n") == theirs.count(b"\n\n"):
        assert ours == theirs
    assert b"".join(WORDS.findall(ours)) == b"".join(WORDS.findall(theirs))


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "plain"])
@pytest.mark.parametrize("case", CASES)
async def test_through_the_proxy_is_the_same_as_direct(rig, case, stream):
    path, fields = CASES[case]
    direct, relayed = await both(rig, path, {**GREEDY, **fields, "stream": stream})
    assert_same(relayed, direct)
    record = await rig.record(relayed)
    assert record["outcome"] == ("ok" if direct.is_success else "client_error")
    assert record["misses"] == 0


@pytest.mark.parametrize("case", ["chat", "completion"])
async def test_asking_for_usage_changes_no_byte(real_engine, new_rig, case):
    rig = await new_rig("--ask-usage", "--engine-metrics", engine=real_engine)
    path, fields = CASES[case]
    direct, relayed = await both(rig, path, {**GREEDY, **fields, "stream": True})
    assert_same(relayed, direct)
    assert relayed.text.count("system_fingerprint") == direct.text.count("system_fingerprint")
    record = await rig.record(relayed)
    assert record["engine"]["name"] == "vllm" and version("vllm").startswith(
        record["engine"]["version"]
    )
    names = {sample.name for sample in rig.proxy.samples()}
    assert {"vllm:num_requests_running", "everytoken_requests_total"} <= names


async def test_the_sdk_streams_chat_and_the_ids_add_up_to_usage(rig):
    stream = await rig.sdk.chat.completions.create(
        **GREEDY,
        messages=HI,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"return_token_ids": True},
    )
    *chunks, last = [chunk async for chunk in stream]
    ids = [i for chunk in chunks[1:] for i in chunk.choices[0].token_ids]
    assert len(ids) == last.usage.completion_tokens > 1
    labels = {"model": rig.engine.model, "endpoint": CHAT, "tier": "0-4K"}
    assert rig.metric("output_tokens_total", **labels) == len(ids)
    assert rig.metric("prompt_tokens_total", **labels) == last.usage.prompt_tokens
    for name in ("time_to_first_token_seconds", "time_per_output_token_seconds"):
        assert rig.metric(f"{name}_count", **labels) == 1 and rig.metric(f"{name}_sum") > 0
    assert (await rig.record(stream.response))["choices"][0]["token_ids"] == ids


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "plain"])
async def test_a_batch_of_prompts_with_two_choices_each_is_counted_from_ids(rig, stream):
    ask = {**GREEDY, "prompt": ["One", "Two and three"], "n": 2, "temperature": 1}
    ask["extra_body"] = {"ignore_eos": True}
    usage = (await rig.sdk.completions.create(**ask)).usage
    raw = await rig.sdk.completions.with_raw_response.create(**ask, stream=stream)
    await raw.http_response.aread()
    record = await rig.record(raw)
    assert [choice["output_tokens"] for choice in record["choices"]] == [8] * 4
    assert (record["prompt_tokens"], record["count_source"]) == (usage.prompt_tokens, "ids")
    assert (record["ttft_s"] is not None) == stream


@pytest.mark.parametrize("asked", [True, False], ids=["asked", "not asked"])
async def test_a_forced_special_token_is_seen(rig, asked):
    ids = [81, IM_START, 82, END]
    stream = await rig.sdk.chat.completions.create(
        **GREEDY, messages=HI, stream=True, extra_body={"return_token_ids": asked, **script(*ids)}
    )
    choices = [chunk.choices[0] async for chunk in stream][1:]
    assert "".join(choice.delta.content for choice in choices) == "ab"
    assert [i for choice in choices for i in choice.token_ids or ()] == (ids if asked else [])
    assert (await rig.record(stream.response))["choices"][0]["token_ids"] == ids


def running_requests(engine):
    text = httpx.get(f"{engine.url}/metrics", trust_env=False, verify=False).text
    return float(re.search(r"^vllm:num_requests_running\S* (\S+)", text, re.MULTILINE)[1])


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "plain"])
async def test_a_disconnect_stops_the_engine(rig, stream):
    body = {**GREEDY, "messages": HI, "max_tokens": 8000, "stream": stream, **script(81)}
    _, writer = await rig.connect(raw_request(body, headers=["content-type: application/json"]))
    await eventually(lambda: running_requests(rig.engine) == 1)
    writer.close()
    await eventually(lambda: running_requests(rig.engine) == 0)  # 8,000 tokens take minutes
    assert rig.outcomes() == {"cancelled": 1}


async def test_the_sdk_raises_the_engines_own_errors(rig):
    with pytest.raises(openai.NotFoundError, match="`nope` does not exist"):
        await rig.sdk.chat.completions.create(model="nope", messages=HI, stream=True)
    assert "m" in [model.id async for model in rig.sdk.models.list()]


async def assert_measured(rig, response, usage):
    record = await rig.record(response)
    assert (record["outcome"], record["count_source"]) == ("ok", "usage")
    assert record["prompt_tokens"] == usage.input_tokens > 0
    assert record["output_tokens"] == usage.output_tokens > 1
    assert 0 < record["ttft_s"] < record["duration_s"] and record["choices"][0]["tpot_s"] > 0


async def test_the_responses_api(rig):
    ask = {"model": "m", "input": "Say hi.", "max_output_tokens": 8, "temperature": 0}
    stream = await rig.sdk.responses.create(**ask, stream=True)
    events = [event async for event in stream]
    await assert_measured(rig, stream.response, events[-1].response.usage)
    plain = await rig.sdk.responses.create(**ask)
    assert "".join(getattr(event, "delta", "") for event in events) == plain.output_text
    assert rig.metric("output_tokens_total") == 2 * plain.usage.output_tokens


async def test_the_messages_api(rig):
    ask = {"model": "m", "messages": HI, "max_tokens": 8, "extra_body": {"temperature": 0}}
    async with anthropic.AsyncAnthropic(base_url=rig.proxy.url, api_key="k") as sdk:
        stream = await sdk.messages.create(**ask, stream=True)
        events = [event async for event in stream]
        plain = await sdk.messages.create(**ask)
    await assert_measured(rig, stream.response, plain.usage)
    deltas = [event.delta.text for event in events if event.type == "content_block_delta"]
    assert "".join(deltas) == plain.content[0].text
    assert rig.metric("output_tokens_total") == 2 * plain.usage.output_tokens


async def test_reasoning_and_tool_calls(real_engine_with_parsers, new_rig):
    rig = await new_rig(engine=real_engine_with_parsers)
    (recording,) = (r for r in ALL if r.name.endswith("qwen3_coder_tool_noids"))
    body = json.loads(recording.request)
    ids = [int(number) for number in body["vllm_xargs"]["script"].split(",")]
    for change in ({}, {"include_reasoning": False}, {"stream": False, "stream_options": None}):
        direct, relayed = await both(rig, CHAT, body | change)
        assert_same(relayed, direct)
        assert "get_weather" in relayed.text
        assert '"delta":{},"logprobs":null,"finish_reason":null' not in relayed.text
        record = await rig.record(relayed)
        (choice,) = record["choices"]
        assert (record["output_tokens"], choice["finish_reason"]) == (len(ids), "tool_calls")
        if is_latest() and "include_reasoning" in change:  # it withholds the ids on purpose
            assert (choice["token_ids"], choice["tpot_s"]) == (None, None)
            continue
        assert choice["token_ids"] == ids
        assert not record["stream"] or record["ttft_s"] < record["first_answer_s"]


@pytest.mark.slow
async def test_vllms_own_benchmark_agrees_with_our_figures(rig, tmp_path):
    if is_latest():
        pytest.skip("one version is enough")
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "bench", "serve"]
    command += ["--base-url", rig.proxy.url, "--model", "m", "--tokenizer", model_folder()]
    command += ["--random-input-len", "256", "--random-output-len", "24", "--num-prompts", "8"]
    command += ["--max-concurrency", "1", "--temperature", "0", "--request-id-prefix", "bench-"]
    command += ["--save-result", "--result-filename", "result.json"]
    subprocess.run(command, cwd=tmp_path, env=engine_environment(), check=True)
    theirs = json.loads((tmp_path / "result.json").read_text())
    records = [await rig.record(f"bench-{number}") for number in range(8)]
    assert sum(record["output_tokens"] for record in records) == theirs["total_output_tokens"]
    assert sum(record["prompt_tokens"] for record in records) == theirs["total_input_tokens"]
    ours = {
        "ttft": sum(record["ttft_s"] for record in records) / 8 * 1000,
        "tpot": sum(record["choices"][0]["tpot_s"] for record in records) / 8 * 1000,
    }
    for name, mean_ms in ours.items():
        print(f"mean {name}: ours {mean_ms:.2f} ms, theirs {theirs[f'mean_{name}_ms']:.2f} ms")
        assert mean_ms == pytest.approx(theirs[f"mean_{name}_ms"], rel=0.1)


@pytest.mark.slow
async def test_the_newest_sdk(rig):
    """vLLM 0.18.1 holds the SDK at 2.24, so the newest gets an environment of its own."""
    if not version("vllm").startswith("0.18"):
        pytest.skip("this environment has the newest")
    uv = shutil.which("uv", path=Path(sys.executable).parent) or "uv"
    command = [uv, "run", "--isolated", "--no-project", "--python", sys.executable, "--upgrade"]
    command += ["--with", "openai", Path(__file__).with_name("sdk_user.py")]
    done = subprocess.run(
        [*command, rig.proxy.url, rig.engine.url], stdout=subprocess.PIPE, check=True
    )
    newest, relayed, direct = json.loads(done.stdout)
    assert newest != openai.__version__
    assert relayed == direct and all(relayed)
    assert rig.outcomes() == {"ok": 3}
