"""The settings that change precision, on real weights in the CPU engine."""

import re

import pytest

from benchmarks.kernels.precision import SETTINGS, agreement, perplexity, read
from tests.support.real_engine import running_engine

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def in_int8(tmp_path_factory):
    with running_engine(tmp_path_factory.mktemp("int8"), env=SETTINGS["Both in INT8"]) as engine:
        yield engine


# A short prompt is no large chunk, so it meets the INT8 cache alone.
@pytest.mark.parametrize(
    ("chapter", "tokens", "change", "least", "most"),
    [("types", 700, 0.005, 0.97, 1.0), ("compound", 2048, 0.01, 0.93, 0.985)],
    ids=["cache", "cache-and-prefill"],
)
def test_perplexity_stays_near(real_engine, in_int8, chapter, tokens, change, least, most):
    exact, rounded = read(real_engine, chapter, tokens), read(in_int8, chapter, tokens)
    assert max(abs(a - b) for (a, _), (b, _) in zip(exact, rounded, strict=True)) > 0.01
    assert perplexity(rounded) == pytest.approx(perplexity(exact), rel=change)
    assert least <= agreement(rounded, exact) <= most


def test_the_int8_cache_holds_more_tokens(real_engine, in_int8):
    exact, rounded = (
        int(re.search(r"KV cache size: ([\d,]+)", engine.log())[1].replace(",", ""))
        for engine in (real_engine, in_int8)
    )
    assert rounded / exact == pytest.approx(4 * 64 / (64 + 4), rel=0.01)  # from fp32, at head 64


def test_fp8_prefill_stays_within_one_percent(real_engine, tmp_path):
    with running_engine(tmp_path, env=SETTINGS["FP8 prefill"]) as engine:
        rounded = read(engine, "compound", 2048)
        assert "30 projections multiply in fp8" in engine.log()  # one in each layer
    exact = read(real_engine, "compound", 2048)
    assert perplexity(rounded) == pytest.approx(perplexity(exact), rel=0.01)
    assert 0.93 <= agreement(rounded, exact) <= 0.99


def test_an_engine_whose_steps_are_too_small_for_8_bits_says_so(tmp_path):
    flag, env = "--max-num-batched-tokens=1024", SETTINGS["INT8 prefill"]
    with running_engine(tmp_path, flag, env=env) as engine:
        log = engine.log()
    assert "low_precision_prefill: stock, because it takes steps of 2048 tokens or more" in log
    assert "projections multiply in" not in log
