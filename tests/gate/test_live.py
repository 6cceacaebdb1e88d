"""From requests through the real proxy to a report and a verdict."""

import asyncio

import httpx
import pytest

from tests.support.command import everytoken
from tests.support.fake_engine import DONE, FakeEngine, role, token
from tests.support.proxy import running_proxy


def chat(proxy, words, **more):
    body = {"model": "m", "messages": [{"role": "user", "content": words}], "stream": True, **more}
    return httpx.post(f"{proxy.url}/v1/chat/completions", json=body, trust_env=False, timeout=300)


async def as_told(call):
    words = call.json["messages"][0]["content"]
    if words.isdecimal():
        return await call.reply({"error": {"message": "no"}}, int(words))
    await call.start()
    await asyncio.sleep(1.2 if words == "late" else 0)
    await call.send(role(), token("a"), token("b", [8, 9]))
    if words == "cut":
        return call.die()
    await call.send(token("", [2], "stop"), DONE)
    await call.end()


def test_the_report_agrees_with_the_metrics(tmp_path):
    with (
        FakeEngine(as_told) as engine,
        running_proxy(engine.url, "--trace-dir", tmp_path, "--slo-ttft", 1) as proxy,
    ):
        for words in ("hi", "cut", "400", "429", "500", "late", "hi"):
            chat(proxy, words)
        samples = proxy.samples()
    total = everytoken("report", tmp_path, "--json", "--slo-ttft", 1).json["total"]

    def counts(name, label):
        found = {}
        for sample in samples:
            if sample.name == f"everytoken_{name}" and sample.value:
                found[sample.labels[label]] = found.get(sample.labels[label], 0) + sample.value
        return found

    assert total["requests"] == 7 and total["outcomes"] == counts("requests_total", "outcome")
    goodput = {key: count for key in ("met", "missed") if (count := total["goodput"][key])}
    assert goodput == counts("slo_requests_total", "result") and goodput["missed"] >= 3


@pytest.mark.slow
def test_two_runs_of_real_vllm_reach_a_verdict(real_engine, compare, tmp_path):
    prompts = ("Count from one to fifty.", "Name all the planets.", "Describe the sea.")
    for name, lengths in (("a", (6, 6, 6)), ("b", (6, 4, 6))):
        with running_proxy(real_engine.url, "--trace-dir", tmp_path / name) as proxy:
            for words, length in zip(prompts, lengths, strict=True):
                chat(proxy, words, temperature=0, max_tokens=length).raise_for_status()
    runs = tmp_path / "a", tmp_path / "b"
    result = compare(
        *runs, gate='base = "contest"\nlimits = {ttft_p99_ratio = inf, tpot_p99_ratio = inf}'
    )
    assert result["verdict"] == "pass" and list(result["tiers"]) == ["0-4K"]
    # Another max_tokens makes another request, whose shorter answer is no change.
    outputs = result["outputs"]
    assert (result["paired_by"], outputs["paired"], outputs["changed"]) == ("fingerprint", 2, 0)
    assert compare(*runs)["verdict"] == "unknown"
    assert compare(*runs, gate="limits.ttft_p99_s = 1e-6")["verdict"] == "fail"
