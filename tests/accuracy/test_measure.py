import asyncio
import json
import math
import re
import signal
import subprocess
import sys
import time
from collections import Counter

import pytest
from pytest import approx

from everytoken.drive.accuracy import endpoint
from tests.support.command import everytoken
from tests.support.fake_engine import FakeEngine
from tests.support.proxy import running_proxy
from tests.support.runs import write
from tests.traces.test_trace_writer import Writer, record

SMALL = ("--length", 512, "--samples", 4)
RETRIEVAL = (*SMALL, "--task", "retrieval")


def solve(prompt):
    if key := re.search(r"What is the code of the (.+?)\?", prompt):
        return re.search(rf"code of the {key[1]} is (\d+)", prompt)[1]
    if "occur most often" in prompt:
        words = Counter(prompt.split("\n\n")[1].split(", "))
        return json.dumps([word for word, _ in words.most_common(10)])
    return re.search(r"SAY (.*?)!", prompt)[1]


async def answer(call):
    if call.target == "/v1/models":
        return await call.reply({"data": [{"id": "m"}]})
    if call.target == "/v1/completions":
        # A word is a token, at a probability of 1/4. One more is generated, which must not count.
        words = call.json["prompt"].split()
        logprobs = [None, *[math.log(1 / 4)] * (len(words) - 1), -99.0]
        tops = [None, *({word: -2.0, "the": -1.0} for word in words[1:]), {"x": -99.0}]
        choice = {"logprobs": {"token_logprobs": logprobs, "top_logprobs": tops}}
        return await call.reply({"choices": [choice], "usage": {"prompt_tokens": len(words)}})
    message = {"content": solve(call.json["messages"][0]["content"])}
    await call.reply({"choices": [{"message": message, "finish_reason": "stop"}]})


def posts(engine):
    return [call for call in engine.calls if call.method == "POST"]


def failing(engine, numbers, fail):
    """Make the engine fail the requests of these numbers, counted from 1."""

    async def handler(call):
        fails = call.method == "POST" and len(posts(engine)) in numbers
        await (fail if fails else answer)(call)

    engine.handler = handler


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setattr(endpoint, "_RETRY_WAITS_S", (0, 0))
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with FakeEngine(answer) as running:
        yield running


@pytest.fixture
def measure(engine, tmp_path):
    def run(*flags, url=engine.url):
        return everytoken("accuracy", url, "--out", tmp_path / "out", "--json", *flags)

    return run


def scores(ran):
    return {name: task["score"] for name, task in ran.json["tasks"].items()}


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/chat/completions"])
def test_with_no_files_it_generates_two_tasks(measure, engine, suffix):
    ran = measure(*SMALL, "--concurrency", 3, url=engine.url + suffix)
    assert (ran.code, scores(ran)) == (0, {"retrieval": 100, "aggregation": 100})
    assert [call.json["temperature"] for call in posts(engine)] == [0] * 8
    assert "aggregation: 4 of 4" in ran.err


def test_all_four_tasks_from_files_and_again_from_the_saved_answers(measure, engine, tmp_path):
    data = tmp_path / "data"
    question = {"input": "Where {0}?", "context": "SAY in Paris!", "answers": ["Paris"]}
    write(data / "hotpotqa.jsonl", [question])
    write(data / "hotpotqa_e.jsonl", [question] * 2)
    write(data / "gov_report.jsonl", [{"input": "", "context": "SAY a b!", "answers": ["a c"]}])
    write(data / "retrieval_multi_point.jsonl", [{"prompt": "SAY 12!", "target_text": "13"}])
    write(data / "cwe.jsonl", [{"prompt": "SAY b, a!", "target_list": ["a", "b"]}])
    expected = {"hotpotqa": 200 / 3, "gov_report": 50, "retrieval": 0, "aggregation": 100}
    assert scores(measure("--data", data)) == approx(expected)
    assert "Question: Where {0}?" in posts(engine)[0].json["messages"][0]["content"]
    assert scores(everytoken("accuracy", tmp_path / "out", "--json")) == approx(expected)


def test_a_faulty_row_stops_it_before_any_request(measure, engine, tmp_path):
    rows = [{"input": "?", "context": "c", "answers": ["a"]}, {"input": "?", "answers": ["a"]}]
    measure("--data", write(tmp_path / "hotpotqa.jsonl", rows)).refused("line 2", "`context`")
    assert not engine.calls


@pytest.mark.parametrize(
    ("fail", "tries", "cause"),
    [
        (lambda call: call.reply({"error": {"message": "too long"}}, 400), 1, "HTTP 400: too long"),
        (lambda call: call.reply(b"busy", 503), 3, "HTTP 503: busy"),
        (lambda call: call.reply(b"<html>"), 1, "not an OpenAI response"),
        (lambda call: call.reply({"choices": []}), 1, "no message"),
        (lambda call: call.reply({"choices": [{"finish_reason": "abort"}]}), 1, "abort"),
    ],
)
def test_a_failure_is_reported_unscored_and_alone_is_asked_again(
    measure, engine, fail, tries, cause
):
    failing(engine, range(2, 2 + tries), fail)
    ran = measure(*RETRIEVAL)
    task = ran.json["tasks"]["retrieval"]
    assert (ran.code, task["score"], task["answered"], task["failed"]) == (2, 100, 3, 1)
    assert cause in next(iter(task["errors"]))
    sent = len(posts(engine))
    again = measure(*RETRIEVAL)
    assert (again.code, len(posts(engine))) == (0, sent + 1)
    assert "3 of 4 answers are taken from" in again.err


def test_a_passing_fault_is_retried(measure, engine):
    async def hang_up(call):
        call.die()

    failing(engine, [2], hang_up)
    assert measure(*RETRIEVAL).code == 0 and len(posts(engine)) == 5


def test_a_silent_engine_is_given_up_and_has_no_score(measure, engine):
    engine.handler = lambda call: asyncio.sleep(600)
    ran = measure(*RETRIEVAL, "--model", "m", "--timeout", 0.2)
    task = ran.json["tasks"]["retrieval"]
    assert (ran.code, task["score"]) == (2, None)
    assert task["errors"] == {
        "Timeout: no whole answer in 0.2 s": 3,
        "not sent, after 3 failures in a row": 1,
    }


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_it_resumes_after_an_interruption(measure, engine, tmp_path, stop):
    failing(engine, [3], lambda call: asyncio.sleep(600))
    command = [sys.executable, "-m", "everytoken", "accuracy", engine.url, *map(str, RETRIEVAL)]
    with subprocess.Popen(
        [*command, "--out", tmp_path / "out"],
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        while len(posts(engine)) < 3 and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(stop)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode not in (0, 1)
    assert (tmp_path / "out" / "journal.jsonl").stat().st_mode & 0o777 == 0o600  # it has answers
    with (tmp_path / "out" / "journal.jsonl").open("a") as journal:
        journal.write('{"request": "cut by the ki')
    assert scores(measure(*RETRIEVAL)) == {"retrieval": 100}
    assert len(posts(engine)) == 5


@pytest.mark.parametrize("change", [("--seed", 1), ("--model", "n"), ("--extra-body", '{"a": 1}')])
def test_another_request_is_never_answered_from_the_folder(measure, engine, change):
    measure(*RETRIEVAL)
    measure(*RETRIEVAL, *change)
    assert len(posts(engine)) == 8


def test_the_key_is_sent_and_never_saved(measure, engine, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "test-key")
    measure(*RETRIEVAL)
    assert {call.headers["authorization"] for call in engine.calls} == {"Bearer test-key"}
    assert not any(b"test-key" in file.read_bytes() for file in tmp_path.rglob("*.json*"))


@pytest.mark.parametrize("status", [200, 401])
def test_a_key_that_the_endpoint_quotes_is_never_shown(
    measure, engine, tmp_path, monkeypatch, status
):
    async def quote(call):
        text = f"{'x' * 170} Incorrect API key provided: sk-made-up-123"
        await call.reply(
            {"error": {"message": text}, "choices": [{"message": {"content": text}}]}, status
        )

    engine.handler = quote
    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up-123")
    runs = measure(*RETRIEVAL, "--model", "m"), measure(*RETRIEVAL)
    shown = [ran.out + ran.err for ran in runs]
    shown += [file.read_text() for file in (tmp_path / "out").rglob("*.json*")]
    assert "Incorrect API key" in "".join(shown) and not any("sk-" in text for text in shown)


def test_the_timeout_ends_an_answer_that_drips(measure, engine):
    async def drip(call):
        await call.start()
        for _ in range(3000):
            await call.send(b" ")
            await asyncio.sleep(0.02)

    engine.handler = drip
    ran = measure(*RETRIEVAL, "--samples", 1, "--model", "m", "--timeout", 0.5)
    assert ran.json["tasks"]["retrieval"]["errors"] == {"Timeout: no whole answer in 0.5 s": 1}


def test_rulers_folder_is_asked_as_ruler_asks(measure, engine, tmp_path):
    for task in ("niah_single_1", "niah_multikey_2", "cwe", "fwe"):
        row = {"input": f"{task}. ", "answer_prefix": "SAY It is Ab-12.!", "outputs": ["ab-12"]}
        write(tmp_path / "data" / task / "validation.jsonl", [row, row | {"input": "second. "}])
    ran = measure("--data", tmp_path / "data", "--samples", 2)
    assert scores(ran) == {"retrieval": 100, "aggregation": 100}
    sent = [call.json["messages"][0]["content"] for call in posts(engine)]
    assert sent[0] == "niah_multikey_2. SAY It is Ab-12.!" and sent[1].startswith("niah_single_1")
    assert scores(everytoken("accuracy", tmp_path / "out", "--json")) == scores(ran)
    alone = measure("--data", tmp_path / "data/cwe/validation.jsonl", "--task", "aggregation")
    assert alone.json["tasks"]["aggregation"]["answered"] == 2


def test_perplexity_covers_the_whole_text_and_no_generated_token(measure, engine, tmp_path):
    text = " ".join(f"word{number}" for number in range(600))
    (tmp_path / "text.txt").write_text(text)
    result = measure("--perplexity", tmp_path / "text.txt", "--length", 512).json
    assert [result["perplexity"][key] for key in ("value", "tokens")] == approx([4, 600 - 3])
    assert set(result["perplexity"]["top_tokens"]) == {"the"} and not result["tasks"]
    assert "".join(call.json["prompt"] for call in posts(engine)) == text


def test_an_endpoint_without_prompt_logprobs_gives_no_perplexity(measure, engine, tmp_path):
    choice = {"logprobs": {"token_logprobs": [-0.1]}}
    failing(engine, [1], lambda c: c.reply({"choices": [choice], "usage": {"prompt_tokens": 3}}))
    (tmp_path / "text.txt").write_text("three short words")
    ran = measure("--perplexity", tmp_path / "text.txt")
    assert (ran.code, ran.json["perplexity"]["value"]) == (2, None)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--task", "mmlu"), "choose from hotpotqa"),
        (("--task", "hotpotqa"), "give --data"),
        (("--length", 10), "at least 512"),
        (("--extra-body", "[]"), "JSON object"),
        (("--extra-body", '{"temperature": 1}'), "cannot set temperature"),
        (("--data", "absent.jsonl"), "absent.jsonl"),
        (("--perplexity", "absent.txt"), "absent.txt"),
    ],
)
def test_faulty_options(measure, flags, words):
    measure(*flags).refused(words)


def test_an_engine_that_is_down(measure, engine):
    engine.stop()
    measure(*SMALL).refused("cannot list the models", engine.url)
    engine.start()


def test_its_requests_through_the_proxy_are_no_part_of_the_run(measure, engine, tmp_path):
    with Writer(tmp_path / "run") as writer:
        writer.write(record(0))
    with running_proxy(engine.url, "--trace-dir", tmp_path / "run") as proxy:
        assert measure(*RETRIEVAL, url=proxy.url).code == 0
    assert sum(len(f.read_text().splitlines()) for f in (tmp_path / "run").glob("*.jsonl")) == 5
    assert everytoken("report", tmp_path / "run", "--json").json["total"]["requests"] == 1


@pytest.mark.slow
def test_real_vllm(real_engine, tmp_path):
    def perplexity(name, words):
        (tmp_path / name).write_text(" ".join(words))
        flags = ("--perplexity", tmp_path / name, "--out", tmp_path / "out", "--json")
        return everytoken("accuracy", real_engine.url, "--model", "m", *flags).json["perplexity"]

    words = "The sun rises in the east and sets in the west, and the moon goes round it.".split()  # noqa: SIM905
    plain, scrambled = perplexity("plain", words), perplexity("scrambled", sorted(words))
    assert 1 < plain["value"] < 50 < scrambled["value"]
    assert len(plain["top_tokens"]) == plain["tokens"] >= len(words) - 1

    flags = ("--length", 512, "--samples", 1, "--extra-body", '{"max_tokens": 20}', "--json")
    ran = everytoken("accuracy", real_engine.url, "--model", "m", "--out", tmp_path, *flags)
    assert ran.code == 0, ran.err
    for task in ran.json["tasks"].values():
        assert task["answered"] == 1 and task["mean_prompt_tokens"] == approx(512, rel=0.15)
