"""`everytoken serve MODEL` as a process: each way that it ends, and real vLLM behind it."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import openai
import pytest

from everytoken_engine.settings import read_max_gap_s, read_steps_key
from tests.launch.fake_vllm import descendants, is_running, wait_until
from tests.support.proxy import BANNER, RunningProxy
from tests.support.real_engine import MODEL, START_LIMIT_S, engine_environment, own_cache
from tests.support.sockets import LOOPBACK, listening_addresses


@pytest.fixture
def serve(tmp_path):
    """Starts the command as a shell does, at the head of a process group."""
    log_file = tmp_path / "serve.log"

    def start(*words, env, hangup=signal.SIG_DFL):
        command = [sys.executable, "-m", "everytoken", "serve", "--port=0", "--admin-port=0"]
        with log_file.open("w") as log:
            process = subprocess.Popen(
                [*command, *words],
                stdout=log,
                stderr=log,
                cwd=tmp_path,
                env=env,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGHUP, hangup),
            )
        stack.callback(process.wait)
        stack.callback(process.kill)
        return process, log_file

    with contextlib.ExitStack() as stack:
        yield start


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["loading", "serving"])
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
def test_no_signal_leaves_a_process(fake_vllm, serve, stage, name):
    env = fake_vllm.environment(FAKE_START="hang" if stage == "loading" else "")
    process, log = serve("m", env=env)
    if stage == "serving":
        RunningProxy(process, log)
    wait_until(lambda: fake_vllm.events("serve"))
    os.killpg(process.pid, signal.Signals[name])
    status = process.wait(60)
    if name in ("SIGINT", "SIGTERM"):
        assert (status, fake_vllm.survivors()) == (0, [])
    wait_until(lambda: not fake_vllm.survivors())
    assert "Traceback" not in log.read_text()


@pytest.mark.slow
def test_under_nohup_the_proxy_and_the_engine_outlive_the_terminal(fake_vllm, serve):
    process, log = serve("m", env=fake_vllm.environment(), hangup=signal.SIG_IGN)
    RunningProxy(process, log)
    running = fake_vllm.survivors()
    os.killpg(process.pid, signal.SIGHUP)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(2)
    assert running and fake_vllm.survivors() == running
    process.terminate()
    assert (process.wait(60), fake_vllm.survivors()) == (0, [])


def test_the_engines_death_ends_the_proxy(fake_vllm, serve):
    process, log = serve("m", env=fake_vllm.environment())
    RunningProxy(process, log)
    os.kill(fake_vllm.events("serve")[0]["pid"], signal.SIGKILL)
    assert process.wait(60) == 2
    assert "everytoken: the engine died: it was killed by SIGKILL" in log.read_text()
    assert not fake_vllm.survivors()


@pytest.mark.parametrize(
    ("flags", "key", "is_recorded"),
    [((), "", True), ((), "off", False), (("--profile", "bench"), "mine", False)],
)
@pytest.mark.slow
def test_the_engine_records_its_steps_unless_the_contest_or_the_user_forbids_it(
    fake_vllm, serve, flags, key, is_recorded
):
    RunningProxy(*serve("m", *flags, env=fake_vllm.environment(EVERYTOKEN_STEPS_KEY=key)))
    (started,) = fake_vllm.events("serve")
    assert (read_steps_key(started["env"]) is not None) is is_recorded


def test_the_gap_reaches_the_engine_except_under_the_contests_rules(fake_vllm, serve):
    env = fake_vllm.environment(EVERYTOKEN_MAX_GAP="1")
    process, log = serve("m", "--profile", "bench", env=env)
    assert process.wait(60) == 2 and "the contest's rules forbid" in log.read_text()
    RunningProxy(*serve("m", "--max-gap", "0.06", env=env))
    (started,) = fake_vllm.events("serve")
    assert read_max_gap_s(started["env"]) == 0.06


def test_the_bench_profile_starts_with_the_locked_flags_and_refuses_others(fake_vllm, serve):
    env = fake_vllm.environment()
    process, log = serve("m", "--profile", "bench", "--", "--max_num_seqs=4", env=env)
    assert process.wait(60) == 2
    assert "--max-num-seqs 4 is locked" in log.read_text()
    RunningProxy(*serve("m", "--profile", "bench", "--", "--block-size", "32", env=env))
    [start] = fake_vllm.events("serve")
    assert {"--max-num-seqs=128", "--block-size=32"} <= set(start["argv"])


@pytest.mark.engine
def test_real_vllm_serves_on_loopback_and_its_cores_death_is_reported(serve):
    process, log = serve(MODEL, "--profile", "dev", env=engine_environment())
    wait_until(lambda: process.poll() is not None or BANNER.search(log.read_text()), START_LIMIT_S)
    proxy = RunningProxy(process, log)
    assert "everytoken: fetching and loading the weights" in proxy.log()
    client = openai.OpenAI(
        base_url=f"{proxy.url}/v1", api_key="none", http_client=httpx.Client(trust_env=False)
    )
    stream = client.completions.create(
        model=MODEL, prompt="The capital of France is", max_tokens=3, temperature=0, stream=True
    )
    assert "Paris" in "".join(chunk.choices[0].text for chunk in stream)
    assert proxy.metric("output_tokens_total") == 3

    family = descendants(process.pid)
    assert listening_addresses([process.pid, *family]) == {LOOPBACK}
    [core] = [pid for pid in family if b"EngineCore" in Path(f"/proc/{pid}/cmdline").read_bytes()]
    os.kill(core, signal.SIGKILL)
    assert process.wait(120) == 2
    assert proxy.log().splitlines()[-1].startswith("everytoken: the engine died: ")
    assert "EngineCore" in proxy.log().splitlines()[-1]
    assert not any(map(is_running, family))


@pytest.mark.engine
@pytest.mark.both_vllms
def test_the_defaults_use_a_card_if_there_is_one_and_stop_cleanly(serve, tmp_path):
    """It downloads nothing, so it runs on an offline machine with a card too."""
    import torch

    from tests.plugin.small_models import SmallLlama

    on_card = torch.cuda.is_available()
    model = SmallLlama(tmp_path / "llama", "bfloat16", "cuda" if on_card else "cpu")
    env = engine_environment(**own_cache(tmp_path / "cache"))
    defaulted = ("EVERYTOKEN_", "VLLM_HOST_IP", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    env = {name: value for name, value in env.items() if not name.startswith(defaulted)}
    # Other tests' engines may share the card, and would spoil vLLM's measure of its own memory.
    room = ["--gpu-memory-utilization=0.1", *[f"--kv-cache-memory-bytes={1 << 30}"] * on_card]
    process, log = serve("llama", "--", *room, env=env)
    wait_until(lambda: process.poll() is not None or BANNER.search(log.read_text()), START_LIMIT_S)
    proxy = RunningProxy(process, log)
    assert ("this machine has no GPU" in proxy.log()) != on_card
    assert bool(list(tmp_path.glob("cache/everytoken/choice-*.json"))) == on_card

    prompt = [8 + token * 7 % 50 for token in range(300)]
    body = {"prompt": prompt, "max_tokens": 20, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "return_token_ids": True, "logprobs": 0}
    reply = httpx.post(f"{proxy.url}/v1/completions", json=body, timeout=300, trust_env=False)
    events = [line[6:] for line in reply.raise_for_status().text.splitlines() if line]
    choices = [json.loads(event)["choices"][0] for event in events[:-1]]
    tokens = [token for choice in choices for token in choice["token_ids"]]
    logprobs = [each for choice in choices for each in choice["logprobs"]["token_logprobs"]]
    assert logprobs == pytest.approx(model.logprobs(prompt, tokens), abs=0.1)
    assert len(tokens) == proxy.metric("output_tokens_total") == 20

    family = descendants(process.pid)
    assert listening_addresses([process.pid, *family]) == {LOOPBACK}
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(120) == 0
    assert not any(map(is_running, family))


@pytest.mark.engine
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--max-model-len 99999", "max_model_len (99999) is greater than the derived"),
        (
            '--speculative-config {"method":"ngram","num_speculative_tokens":3}',
            "The CPU engine cannot verify drafts",
        ),
    ],
    ids=["too long", "drafts"],
)
def test_real_vllms_own_error_is_the_last_line(serve, flags, cause):
    process, log = serve(MODEL, "--", *flags.split(), env=engine_environment())
    assert process.wait(START_LIMIT_S) == 2
    last_line = log.read_text().splitlines()[-1]
    assert last_line.startswith("everytoken: the engine did not start: ")
    assert cause in last_line


@pytest.mark.engine
def test_the_cpu_engine_serves_a_hybrid_as_it_comes_and_refuses_experts(serve, tmp_path):
    import torch

    from tests.plugin import small_models

    if torch.cuda.is_available():
        pytest.skip("it is for a machine without a card")
    for kind in ("qwen", "experts"):
        small_models.make(kind, tmp_path / kind)
    flags = ("--", "--language-model-only", "--max-model-len=256")
    process, log = serve("experts", *flags, env=engine_environment())
    assert process.wait(START_LIMIT_S) == 2
    assert "The CPU engine cannot run a model with experts" in log.read_text().splitlines()[-1]

    process, log = serve("qwen", *flags, env=engine_environment())
    wait_until(lambda: process.poll() is not None or BANNER.search(log.read_text()), START_LIMIT_S)
    body = {"prompt": [8, 9, 10] * 30, "max_tokens": 3, "ignore_eos": True}
    url = f"{RunningProxy(process, log).url}/v1/completions"
    reply = httpx.post(url, json=body, timeout=300, trust_env=False).raise_for_status()
    assert reply.json()["usage"]["completion_tokens"] == 3
