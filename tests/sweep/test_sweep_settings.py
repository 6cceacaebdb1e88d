"""What a sweep works out, or refuses, before it measures anything."""

import shlex
import sys

import pytest

from everytoken.cli.main import main
from everytoken.drive.sweep.configuration import read_configuration
from everytoken.drive.sweep.plan import Load, Plan, gate_with_tiers
from everytoken.drive.sweep.prompts import make_workload
from everytoken.drive.sweep.variants import Variant, make_variants
from everytoken.errors import UserError
from everytoken.launch.command import plan_launch

METRIC = 'vllm:cache_config_info{block_size="16",cache_dtype="auto",engine="0"} 1.0\n'


def plan(*flags, **more):
    gate = gate_with_tiers("contest", (), False)
    return Plan("m", list(flags), None, Variant("baseline"), [], gate, Load(), **more)


def test_the_lists_combine_and_the_standard_example_is_the_default():
    assert [v.flags for v in make_variants()] == [["--block-size", n] for n in ("16", "32", "64")]
    assert make_variants("16", "fp8, int8", "a+b", ["x: A='1 2' -tp 2"]) == [
        Variant(
            "block-16_kv-fp8_kernels-a+b",
            ["--block-size", "16", "--kv-cache-dtype", "fp8"],
            {"EVERYTOKEN_KERNELS": "a,b"},
        ),
        Variant(
            "block-16_kv-int8_kernels-a+b",
            ["--block-size", "16"],
            {"EVERYTOKEN_KV_CACHE": "int8", "EVERYTOKEN_KERNELS": "a,b"},
        ),
        Variant("x", ["-tp", "2"], {"A": "1 2"}),
    ]


def test_a_gap_is_a_variant_that_the_contests_rules_refuse():
    off, paced = make_variants(max_gaps="off, 0.06")
    assert paced == Variant("gap-60ms", env={"EVERYTOKEN_MAX_GAP": "0.06"})
    assert plan().refusals_of(paced) and not plan().refusals_of(off)
    assert not plan(keeps_rules=False).refusals_of(paced)
    with pytest.raises(UserError, match="set EVERYTOKEN_MAX_GAP"):
        plan().launch_of(Variant("v", ["--max-gap", "0.06"]))


def test_a_variant_answers_only_for_the_rules_that_it_breaks_itself():
    shared, own = ("--max-model-len", "512"), Variant("v", ["--max-model-len", "256"])
    assert not plan(*shared).refusals_of(Variant("v", ["--block-size", "32"]))
    assert plan(*shared).refusals_of(own)
    assert not plan(*shared, keeps_rules=False).refusals_of(own)


async def test_random_prompts_have_the_contests_lengths_where_the_context_allows():
    async def lengths(context_tokens):
        workload = await make_workload(plan(), None, context_tokens)
        return [tier.random_tokens for tier in workload.tiers.values()], workload.warnings

    assert await lengths(32768) == ([6315, 13295, 21562], [])
    tokens, [warning] = await lengths(12000)
    assert tokens == [6315, 12000 - 1024 - 64]
    assert warning.startswith("tier 16-32K is left out")


def configuration(flags="", kernels="off", metrics=METRIC, log=(), **env):
    environment = {"EVERYTOKEN_CPU": "1", "EVERYTOKEN_KERNELS": kernels, **env}
    return read_configuration(plan_launch("m", flags.split(), None, environment), env, metrics, log)


def test_engines_are_identical_by_what_they_use_and_not_by_what_was_asked():
    stock = configuration().identity
    assert configuration("--kv-cache-dtype fp8 --block-size 8").identity == stock
    unused = ["everytoken: kernels in use: none, because there is no card"]
    assert configuration(kernels="auto", log=unused).identity == stock
    others = [
        configuration("--seed 1"),
        configuration("--vendor-mode"),
        configuration(EVERYTOKEN_KV_CACHE="int8"),
        configuration(kernels="auto"),
        configuration(kernels="auto", log=["everytoken: kernels in use: linear"]),
        configuration(log=["Setting kv cache block size to 64 for FLASHINFER backend."]),
        configuration("--block-size 32", metrics=""),
        configuration("--block-size 64", metrics=""),
    ]
    assert len({stock, *(other.identity for other in others)}) == len(others) + 1
    assert [other.block_size for other in others[-3:]] == [64, None, None]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--block-size 16,,32", "--block-size takes numbers"),
        ("--block-size 16,16", "two variants are called block-16"),
        ("--variant 'baseline: -tp 2'", "two variants are called baseline"),
        ("--variant '../up: -tp 2'", "must begin with a name"),
        ("--variant=--enforce-eager", "must begin with a name"),
        ("--variant 'a: eager'", "a: 'eager' is neither"),
        ("--variant 'a: --dtype'", "a: vLLM flags: argument --dtype: expected one argument"),
        ("--variant 'a: --port 1'", "a: vLLM's --port cannot be used"),
        ("--profile bench -- --max-num-seqs 4", "profile bench refuses"),
        ("--tier 1-2K", "has no tier 1-2K"),
        ("--prompts absent.jsonl", "cannot read absent.jsonl"),
        ("--prompts bad.jsonl", "bad.jsonl, line 2: expected"),
        ("--prompts empty.jsonl", "empty.jsonl holds no prompts"),
        ("--accuracy-data bad.jsonl", "bad.jsonl"),
        ("--gate strict.toml", "requires accuracy: give --accuracy"),
        ("--out bad.jsonl", "it is not a folder"),
        ("--out .", "sweep.json is not a sweep's"),
        ("--timeout nan", "--timeout must be"),
    ],
)
def test_bad_settings_get_one_line_at_once(tmp_path, monkeypatch, capsys, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.jsonl").write_text('{"prompt": "a"}\n{"text": "b"}\n')
    (tmp_path / "empty.jsonl").touch()
    (tmp_path / "sweep.json").write_text("[]")
    (tmp_path / "strict.toml").write_text("[accuracy]\nrequired = true\n")
    monkeypatch.setattr(sys, "argv", shlex.split(f"everytoken sweep m --out out {options}"))
    with pytest.raises(SystemExit) as ended:
        main()
    [line] = capsys.readouterr().err.splitlines()
    assert ended.value.code == 2
    assert message in line
