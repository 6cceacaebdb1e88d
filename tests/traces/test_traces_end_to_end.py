"""Traces as `everytoken serve` writes them, and as the commands read them."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import httpx
import msgspec
import pytest

from everytoken.meter.record import Record
from tests.support.fake_engine import FakeEngine
from tests.support.proxy import running_proxy

# Recorded from vLLM 0.18.1 on the CPU. Never rewrite it: every later release must still read it.
SCHEMA_1 = Path(__file__).with_name("schema-1.jsonl")


@pytest.fixture
def engine():
    with FakeEngine() as engine:
        yield engine


def ask(proxy, text, indent=None):
    body = {"model": "m", "stream": True, "messages": [{"role": "user", "content": text}]}
    return httpx.post(
        f"{proxy.url}/v1/chat/completions",
        content=json.dumps(body, indent=indent),
        headers={"content-type": "application/json", "authorization": "Bearer sk-made-up"},
        trust_env=False,
        timeout=60,
    ).raise_for_status()


def written(folder):
    return "".join(path.read_text() for path in sorted(folder.glob("*.jsonl")))


def report(run):
    command = [sys.executable, "-m", "everytoken", "report", run, "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def test_a_stop_leaves_a_line_for_each_request_with_no_text_and_no_key(engine, tmp_path):
    with running_proxy(engine.url, "--trace-dir", tmp_path) as proxy:
        responses = [ask(proxy, "a secret"), ask(proxy, "a secret", indent=2), ask(proxy, "other")]
    text = written(tmp_path)
    assert not any(word in text for word in ("secret", "other", "Hi", "sk-made-up"))
    traces = [json.loads(line) for line in text.splitlines()]
    assert [trace["id"] for trace in traces] == [r.headers["x-request-id"] for r in responses]
    [choice] = traces[0]["choices"]
    assert (choice["token_ids"], choice["chunk_kinds"]) == ([7, 2], "cs")
    assert choice["chunk_at_us"][0] / 1e6 == traces[0]["ttft_s"]

    documented = hashlib.sha256(b'[{"role":"user","content":"a secret"}]').hexdigest()[:32]
    assert [trace["prompt_hash"] == documented for trace in traces] == [True, True, False]
    assert report(tmp_path)["tiers"]["0-4K"]["output_tokens"] == 6


def test_the_options_leave_ids_out_and_cap_the_folder(engine, tmp_path):
    options = {"EVERYTOKEN_TRACE_DIR": str(tmp_path), "EVERYTOKEN_TRACE_MAX_BYTES": "3000"}
    with running_proxy(engine.url, "--no-trace-ids", env=options) as proxy:
        last = [ask(proxy, "hi") for _ in range(12)][-1]
    text = written(tmp_path)
    assert 1500 < len(text) <= 3000
    trace = json.loads(text.splitlines()[-1])
    assert (trace["id"], trace["output_tokens"]) == (last.headers["x-request-id"], 2)
    assert trace["choices"][0]["token_ids"] is None


def keeps(new, old):
    """Whether `new` holds all that `old` does. It may have more keys."""
    if isinstance(old, dict):
        return all(key in new and keeps(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(keeps, new, old))
    return new == old


def test_no_key_of_schema_1_is_lost():
    for line in SCHEMA_1.read_bytes().splitlines():
        record = msgspec.json.decode(line, type=Record)
        assert keeps(msgspec.to_builtins(record), json.loads(line))


def test_a_file_of_schema_1_gives_the_same_report():
    tier = report(SCHEMA_1)["tiers"]["0-4K"]
    assert tier["outcomes"] == {"ok": 5, "cancelled": 1}
    assert (tier["prompt_tokens"], tier["output_tokens"]) == (156, 44)
    assert (tier["ttft_s"]["count"], tier["ttft_s"]["max"]) == (4, 1.883092)
    assert (tier["itl_s"]["count"], tier["tpot_s"]["count"]) == (38, 4)
    assert tier["tpot_s"]["p50"] == pytest.approx(0.69358)
