import re
from pathlib import Path

import pytest
from msgspec.structs import replace
from pytest import approx

from everytoken.gate.gate import load_gate
from tests.support.command import everytoken
from tests.support.runs import bench, tiered, trace, write, write_bench

OWN_TIERS = """
[tiers.short]
prompt_tokens = [0, 500]
weight = 3
ttft_p99_s = 0.5

[tiers.long]
prompt_tokens = [500, inf]
weight = 1
"""


def test_a_gate_without_tiers_weighs_the_baselines_equally(compare):
    run = tiered(changes={"4-8K": {"prompt_tokens": 10}})[:20]
    result = compare(run, run, gate='base = "contest"')
    weights = {name: tier["weight"] for name, tier in result["tiers"].items()}
    assert (result["gate"], result["score"]) == ("own", approx(60))
    assert weights == {"0-4K": 50, "8-16K": 50}


def test_own_tiers_weights_and_limits(compare):
    run = [trace(0, prompt_tokens=499), trace(1, prompt_tokens=500)]
    result = compare(run, run, gate=OWN_TIERS)
    assert result["reasons"] == ["short: TTFT P99 is 1.00 s, over the limit of 500.0 ms"]
    assert result["score"] == approx(0.6)


def test_bench_results_follow_the_gates_tiers(compare, tmp_path):
    for size in (100, 900):
        write(tmp_path / "run" / str(size) / "result.json", [bench(size, count=100, ttft_s=0.1)])
    result = compare(tmp_path / "run", tmp_path / "run", gate=OWN_TIERS)
    assert (result["verdict"], result["warnings"]) == ("pass", [])


def test_skip_follows_the_gates_tiers(compare):
    run = [trace(n, prompt_tokens=size) for n, size in enumerate([100] * 3 + [900] * 3)]
    tiers = compare(run, run, "--skip", 2, gate=OWN_TIERS)["tiers"]
    assert [tier["candidate"]["requests"] for tier in tiers.values()] == [1, 1]


@pytest.mark.parametrize(
    ("gate", "candidate", "verdict"),
    [
        ("limits.ttft_p99_ratio = 1.1", {"ttft_s": 1.2}, "fail"),
        ("limits.ttft_p99_ratio = 1.1", {"tpot_s": 0.2}, "fail"),  # the default holds beside it
        ("limits.ttft_p99_ratio = inf", {"ttft_s": 99}, "pass"),
        ("limits.tpot_p99_ratio = 3", {"tpot_s": 0.2}, "pass"),
        ("limits.tpot_p99_s = 0.09", {}, "fail"),
        ("tiers.4-8K = {weight = 1, ttft_p99_ratio = 3}", {"ttft_s": 2}, "pass"),
        ("accuracy.required = true", {}, "fail"),
    ],
)
def test_the_contests_limits(compare, gate, candidate, verdict):
    gate = f'base = "contest"\n{gate}'
    assert compare(tiered(), tiered(**candidate), gate=gate)["verdict"] == verdict


@pytest.mark.parametrize(
    ("text", "base"),
    [
        ("", "service"),
        ("limits.ttft_p99_s = 2", "service"),
        ("tiers.a.prompt_tokens = [0, 9]", "service"),
        ("tiers.4-8K.weight = 1", "contest"),
        ("score.parity = 0.5", "contest"),
    ],
)
def test_a_file_starts_from_service_unless_it_has_what_only_contest_has(tmp_path, text, base):
    (gate := tmp_path / "gate.toml").write_text(text)
    assert load_gate(gate).base == base


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[limits]\nttft_ratio = 2", "unknown field `ttft_ratio`"),
        ("[limit]\nttft_p99_ratio = 2", "unknown field `limit`"),
        ("[limits]\nttft_p99_ratio = 1,5", "line 2"),
        ("limits.ttft_p99_ratio = nan", "ttft_p99_ratio"),
        ("limits.ttft_p99_ratio = '1.5'", "ttft_p99_ratio"),
        ("limits.completion_drop = 5", "completion_drop"),
        ("tiers.4-8K = 20", "must be a table"),
        ("tiers = ['4-8K']", "tiers"),
        ("tiers.4-8k.weight = 1", "one of the names 0-4K, 4-8K"),
        ("tiers.4-8K.weight = -1", "tier 4-8K"),
        ("tiers.a = {weight = 1, prompt_tokens = [9, 5]}", "must rise"),
        ("tiers.4-8K.weight = 1\ntiers.a = {weight = 1, prompt_tokens = [0, 5000]}", "overlap"),
        ("accuracy.tasks = ['mmlu']", "mmlu"),
        ("base = 'services'", 'base must be "service" or "contest"'),
        ("limits.ttft_p50_ratio = 1.2\nscore.parity = 1", 'it needs base = "service"'),
        ("tenants.a = 3", "tenants must be tables"),
        ("tenants.a.ttft_ratio = 3", "tenant a: Object contains unknown field `ttft_ratio`"),
        ("limits.slo_share = 0.9", "slo_share needs"),
        ("base = 'service'\nscore.parity = 1", "unknown field `score`"),
        ("base = 'service'\nbehaviour.length_ratio = 0.5", "length_ratio"),
        pytest.param("name = " + "[" * 2000 + "]" * 2000, "limit of 100 levels", id="deep"),
        pytest.param("a." * 20_000 + "a = 1", "limit of 100 levels", id="deep key"),
        pytest.param("#" * 70_000, "limit of 64 KiB", id="large"),
    ],
)
def test_a_faulty_gate_is_refused_with_its_cause(tmp_path, text, words):
    (gate := tmp_path / "gate.toml").write_text(text)
    run = write_bench(tmp_path / "run")
    everytoken("compare", run, run, "--gate", gate).refused(gate, words)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_gate_saved_on_windows(tmp_path, encoding):
    (gate := tmp_path / "gate.toml").write_text(OWN_TIERS, encoding, newline="\r\n")
    assert load_gate(gate).ranges == [(0, 500), (500, float("inf"))]


def test_the_gates_in_the_manual_load(tmp_path):
    pages = (Path(__file__).parents[2] / "docs" / f"{n}.md" for n in ("gate", "walkthrough"))
    texts = [text for p in pages for text in re.findall(r"(?s)```toml\n(.*?)```", p.read_text())]
    assert texts
    for text in texts:
        (gate := tmp_path / "gate.toml").write_text(text)
        assert load_gate(gate) != replace(load_gate(), name="gate")
