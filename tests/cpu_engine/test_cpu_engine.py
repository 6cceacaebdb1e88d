"""The CPU platform plugin: off until asked for, and right when on."""

import json
import math
from collections import Counter

import httpx
import pytest
import torch

from everytoken_engine.compat.cpu import platform
from everytoken_kernels.attention.reference import paged_attention
from tests.support.real_engine import model_folder

pytestmark = pytest.mark.both_vllms
END = 2
TEXT = "The lighthouse keeper counted the ships that passed, and wrote each name in a book. "


def post(engine, path, **body):
    reply = httpx.post(engine.url + path, json={"model": engine.model, **body}, timeout=600)
    return reply.raise_for_status().json()


def complete(engine, **fields):
    body = {"prompt": "Once upon a time", "max_tokens": 6, "return_token_ids": True} | fields
    return [choice["token_ids"] for choice in post(engine, "/v1/completions", **body)["choices"]]


@pytest.mark.parametrize("value", [None, "", "0"])
def test_it_stays_off_unless_asked_for(monkeypatch, value):
    monkeypatch.delenv("EVERYTOKEN_CPU", raising=False)
    if value is not None:
        monkeypatch.setenv("EVERYTOKEN_CPU", value)
    assert platform() is None


@pytest.mark.parametrize("window", [None, 5, 20])
@pytest.mark.parametrize(("new", "length"), [(1, 1), (1, 37), (16, 16), (9, 41)])
def test_attention_matches_the_kernels_reference(new, length, window):
    from everytoken_engine.compat.cpu.attention import attend, plan_row

    torch.manual_seed(0)
    page, query, blocks = 8, torch.randn(new, 6, 16), torch.randperm(12)[:6]
    k_cache, v_cache = torch.randn(12, 2, page, 2, 16).unbind(1)
    expected = []
    for index, end in enumerate(range(length - new + 1, length + 1)):
        # A window is the same as a sequence that holds nothing else.
        seen = slice(max(0, end - (window or end)), end)
        keys, values = (cache[blocks].flatten(0, 1)[None, seen] for cache in (k_cache, v_cache))
        one_page = torch.tensor([[0]]), torch.tensor([0, 1]), torch.tensor([keys.shape[1]])
        expected.append(paged_attention(query[index : index + 1], keys, values, *one_page, 0.25))
    row = plan_row(slice(0, new), length, blocks, page, window)
    torch.testing.assert_close(attend(query, k_cache, v_cache, row, 0.25), torch.cat(expected))


def test_logprobs_match_transformers(real_engine):
    """Two requests of several pages in one batch: prefill, the paged cache and decode."""
    choices = post(
        real_engine,
        "/v1/completions",
        prompt=[TEXT * 9, "Once upon a time"],
        max_tokens=6,
        temperature=0,
        logprobs=0,
        prompt_logprobs=0,
        return_token_ids=True,
    )["choices"]
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(model_folder(), dtype=torch.float32)
    for choice in choices:
        ids = torch.tensor(choice["prompt_token_ids"] + choice["token_ids"])
        count = len(choice["token_ids"])
        with torch.no_grad():
            logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1)
        expected = logprobs[torch.arange(len(ids) - 1), ids[1:]].tolist()
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected[-count:], abs=2e-3)
        of_prompt = [
            each["logprob"] for step in choice["prompt_logprobs"][1:] for each in step.values()
        ]
        assert of_prompt == pytest.approx(expected[:-count], abs=2e-3)


def test_a_seed_gives_the_same_answer_in_any_batch(real_engine):
    [alone] = complete(real_engine, seed=-7, temperature=1.5)
    assert (
        complete(real_engine, prompt=["Hi", "Once upon a time"], seed=-7, temperature=1.5)[1]
        == alone
    )
    assert complete(real_engine, seed=8, temperature=1.5) != [alone]


def test_a_seed_gives_the_same_answer_when_its_prompt_is_split_over_steps(real_engine):
    """A step takes 2,048 tokens at most, and a second request finds the prompt in the cache."""
    request = {"prompt": [1000 + token for token in range(2100)], "seed": 3, "temperature": 1.5}
    assert complete(real_engine, **request) == complete(real_engine, **request)


def test_draws_follow_the_temperature_and_the_bias(real_engine):
    """Two allowed tokens, biased to odds of 16 to 1, which temperature 2 makes 4 to 1."""
    first, second = 28, 665
    scored = post(
        real_engine,
        "/v1/completions",
        prompt=[[6403, first], [6403, second]],
        max_tokens=1,
        prompt_logprobs=0,
    )["choices"]
    high, low = (next(iter(each["prompt_logprobs"][1].values()))["logprob"] for each in scored)
    drawn = complete(
        real_engine,
        prompt=[6403],
        n=120,
        max_tokens=1,
        seed=1,
        temperature=2,
        allowed_token_ids=[first, second],
        logit_bias={first: math.log(16) - (high - low)},
    )
    counts = Counter(token for [token] in drawn)
    assert set(counts) == {first, second}
    assert 13 <= counts[second] <= 36  # 24 are expected; 7 at temperature 1


def test_top_k_and_top_p_keep_the_likeliest(real_engine):
    greedy = complete(real_engine, temperature=0)
    assert complete(real_engine, temperature=2, top_k=1) == greedy
    assert complete(real_engine, temperature=2, top_p=1e-6) == greedy


def test_min_tokens_holds_back_the_end(real_engine):
    [ids] = complete(real_engine, temperature=0, logit_bias={END: 100}, min_tokens=3)
    assert ids.index(END) == 3


def test_a_penalty_counts_the_tokens_so_far(real_engine):
    fields = {"allowed_token_ids": [28, 665], "logit_bias": {28: 15}, "temperature": 0}
    fields |= {"max_tokens": 20}
    [plain], [penalised] = (complete(real_engine, frequency_penalty=p, **fields) for p in (0, 2))
    assert len(set(plain)) == 1 < len(set(penalised))


def test_an_answer_keeps_to_a_grammar_alone_and_beside_a_free_one(real_engine):
    assert_keeps_to_a_grammar(real_engine)
    body = {"model": real_engine.model, "prompt": "Once", "max_tokens": 2000, "ignore_eos": True}
    route = f"{real_engine.url}/v1/completions"
    with httpx.stream("POST", route, json=body | {"stream": True}, timeout=600) as free:
        next(lines := free.iter_lines())
        assert_keeps_to_a_grammar(real_engine)
        lines.close()


def assert_keeps_to_a_grammar(real_engine):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 1}
    reply = post(
        real_engine,
        "/v1/completions",
        prompt="Is water wet? [true]\nIs ice cold? ",
        temperature=0,
        structured_outputs={"json": schema},
    )
    assert json.loads(reply["choices"][0]["text"]) in ([True], [False])


def test_a_script_dictates_the_tokens(real_engine):
    reply = post(
        real_engine,
        "/v1/completions",
        prompt="Hi",
        return_token_ids=True,
        vllm_xargs={"script": "26843,1,17,2"},
    )
    assert reply["choices"][0]["token_ids"] == [26843, 1, 17, 2]


def test_the_parsers_read_the_renamed_tags(real_engine_with_parsers):
    reply = post(
        real_engine_with_parsers,
        "/v1/chat/completions",
        messages=[{"role": "user", "content": "Say hi."}],
        vllm_xargs={"script": "4239,549,1510,14,26843,17,2"},
    )
    message = reply["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("Let me think", "Hi!")
