"""The CPU platform plugin: off until asked for, and right when on."""

import httpx
import pytest
import torch

from everytoken_engine.cpu import platform
from everytoken_kernels.attention.reference import paged_attention
from tests.support.real_engine import model_folder

TEXT = "The lighthouse keeper counted the ships that passed, and wrote each name in a book. "


def post(engine, path, **body):
    reply = httpx.post(engine.url + path, json={"model": engine.model, **body}, timeout=600)
    return reply.raise_for_status().json()


@pytest.mark.parametrize("value", [None, "", "0"])
def test_it_stays_off_unless_asked_for(monkeypatch, value):
    monkeypatch.delenv("EVERYTOKEN_CPU", raising=False)
    if value is not None:
        monkeypatch.setenv("EVERYTOKEN_CPU", value)
    assert platform() is None


@pytest.mark.parametrize("window", [None, 5, 20])
@pytest.mark.parametrize(("new", "length"), [(1, 1), (1, 37), (16, 16), (9, 41)])
def test_attention_matches_the_kernels_reference(new, length, window):
    from everytoken_engine.cpu.attention import attend, plan_row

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
        return_token_ids=True,
    )["choices"]
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(model_folder(), dtype=torch.float32)
    for choice in choices:
        ids = torch.tensor(choice["prompt_token_ids"] + choice["token_ids"])
        count = len(choice["token_ids"])
        with torch.no_grad():
            logprobs = model(ids[None]).logits[0, -count - 1 : -1].log_softmax(-1)
        expected = logprobs[torch.arange(count), ids[-count:]].tolist()
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=2e-3)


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
