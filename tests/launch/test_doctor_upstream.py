"""`everytoken doctor --upstream`, before engines that give more and less."""

import pytest

from everytoken.launch.vllm_options import installed_options
from tests.support.command import everytoken
from tests.support.fake_engine import DONE, FakeEngine, chat_event, event, role, token
from tests.support.real_engine import free_port

FEATURES = ("token_ids", "cached_tokens", "queue_time")
DETAILS, PER_REQUEST = "--enable-prompt-tokens-details", "--enable-per-request-metrics"


@pytest.fixture(autouse=True)
def _no_key(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


def answering(*, cached=lambda repeats: None, caches="True", **more):
    """As vLLM does. `cached` gives the count, from how often the prompt came before."""
    seen = []

    async def handler(call):
        if call.target == "/metrics":
            line = f'vllm:cache_config_info{{enable_prefix_caching="{caches}"}} 1.0\n'
            return await call.reply(line.encode())
        count = cached(seen.count(call.body))
        seen.append(call.body)
        usage = {"prompt_tokens": 3, "completion_tokens": 1}
        usage["prompt_tokens_details"] = None if count is None else {"cached_tokens": count}
        ids = [7] if call.json.get("return_token_ids") else None
        last = chat_event([], usage=usage, **more)
        await call.stream(role(ids), token("Hi", ids, "length"), last, DONE)

    return handler


def doctor(url, *flags):
    done = everytoken("doctor", "--upstream", url, "--json", *flags)
    return done.code, done.json["upstream"]


def test_an_engine_that_gives_all_gets_one_request_and_no_advice(tmp_path):
    handler = answering(cached=lambda _: 0, metrics={"queue_time_ms": 0.0})
    with FakeEngine(handler, models=("a", "b"), socket_path=str(tmp_path / "s")) as engine:
        code, found = doctor(engine.url, "--model", "b")
    assert (code, found["engine"], found["version"]) == (0, "vllm", "0.18.1")
    assert [found[name] for name in FEATURES] == [{"given": True, "advice": None}] * 3
    assert [call.json["model"] for call in engine.calls if call.method == "POST"] == ["b"]


def test_a_count_that_is_left_out_at_zero_shows_on_a_repeat():
    with FakeEngine(answering(cached=lambda repeats: 800 if repeats else None)) as engine:
        assert doctor(engine.url)[1]["cached_tokens"]["given"]


@pytest.mark.parametrize(
    ("count", "advice"),
    [
        (None, f"no: start vLLM with --enable-prefix-caching {DETAILS}"),
        (0, "yes: always 0 without --enable-prefix-caching"),
    ],
)
def test_a_prefix_cache_that_is_off_is_named(count, advice):
    with FakeEngine(answering(cached=lambda _: count, caches="False")) as engine:
        assert f"cached tokens  {advice}\n" in everytoken("doctor", "--upstream", engine.url).out


def test_an_engine_that_refuses_ids_is_asked_without_and_gets_no_flag_of_vllm():
    serve = answering()

    async def handler(call):
        refuses = b"return_token_ids" in call.body
        await (call.reply({"error": "no"}, 400) if refuses else serve(call))

    with FakeEngine(handler, owner="sglang") as engine:
        code, found = doctor(engine.url)
    assert (code, [found[name]["given"] for name in FEATURES]) == (0, [False] * 3)
    assert "--enable-cache-report" in found["cached_tokens"]["advice"]
    assert "vLLM" not in str(found)


def test_a_model_without_a_chat_template_is_asked_for_a_completion():
    async def handler(call):
        if call.target != "/v1/completions":
            return await call.reply({"error": "no template"}, 400)
        choice = {"index": 0, "text": "a", "finish_reason": "length", "token_ids": [7]}
        await call.stream(event({"choices": [choice]}), DONE)

    with FakeEngine(handler) as engine:
        code, found = doctor(engine.url)
    assert (code, found["route"], found["token_ids"]["given"]) == (0, "/v1/completions", True)


@pytest.mark.parametrize(
    ("fail", "words"),
    [
        (lambda call: call.reply(b"\x1b[2J " + call.headers["authorization"].encode(), 503), "503"),
        (lambda call: call.reply({"error": "no such model"}, 404), "no such model"),
        (lambda call: call.stream(role(), event({"error": "EngineDead"}), DONE), "EngineDead"),
        (lambda call: call.reply(b"<html>Welcome</html>"), "no finished stream"),
    ],
)
def test_an_engine_that_makes_no_tokens_fails(monkeypatch, fail, words):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret\n")
    with FakeEngine(fail) as engine:
        done = everytoken("doctor", "--upstream", engine.url)
    assert done.code == 1 and words in done.out
    assert "\x1b" not in done.out and "sk-secret" not in done.out and "token ids" not in done.out


def test_a_closed_port_fails():
    code, found = doctor(f"http://127.0.0.1:{free_port()}")
    assert (code, found["answers"], found["token_ids"]) == (1, False, None)
    assert "refused" in found["trouble"]


def test_what_keeps_it_from_asking_is_an_error():
    with FakeEngine(lambda call: call.reply({}, 401)) as engine:
        everytoken("doctor", "--upstream", engine.url).refused("OPENAI_API_KEY is not set")
    everytoken("doctor", "--upstream", "localhost").refused("is not a URL")
    everytoken("doctor", "--model", "m").refused("--upstream")


@pytest.mark.both_vllms
def test_real_vllm_without_flags(real_engine):
    code, found = doctor(f"{real_engine.url}/v1")
    version = installed_options().version
    assert (code, found["version"], found["model"]) == (0, version, real_engine.model)
    assert [found[name]["given"] for name in FEATURES] == [True, False, False]
    assert found["cached_tokens"]["advice"] == f"start vLLM with {DETAILS}"
    assert found["queue_time"]["advice"].endswith(PER_REQUEST)
    assert ("upgrade" in found["queue_time"]["advice"]) == (version in ("0.18.1", "0.21.0"))
