"""Whole sweeps, with the real proxy and judge, over a fake vLLM whose speed and fate are set."""

import json
import math
import signal

import pytest

from everytoken import traces
from tests.launch.fake_vllm import FakeVllm, wait_until
from tests.replay.recordings import request, write

BASE = "m --out out --gate gate.toml --requests 8 --no-control"

pytestmark = pytest.mark.slow


@pytest.fixture
def vllm(tmp_path):
    fake = FakeVllm(tmp_path / "fake")
    yield fake
    wait_until(lambda: not fake.survivors())


def variant(name, **variables):
    words = " ".join(f"FAKE_{key.upper()}='{value}'" for key, value in variables.items())
    return '--variant "{}: {}"'.format(name, words.replace('"', '\\"'))


def test_variants_are_ranked_dropped_refused_and_survived(sweeper, vllm):
    variants = [
        variant("broken", start="fail"),
        variant("slow", slowdown='{"10": 2}'),
        variant("late", slowdown='{"30": 2}'),
        variant("fast", slowdown='{"10": 0.5, "30": 0.5}'),
        "--variant 'cheat: --speculative_config.method=ngram'",
    ]
    env = vllm.environment(EVERYTOKEN_HOST="no-such-address", EVERYTOKEN_PROFILE="dev")
    status, table, progress = sweeper.run(f"{BASE} {' '.join(variants)}", env)
    assert status == 0, progress
    entries = sweeper.entries()
    assert [(name, entry["status"], entry["rank"]) for name, entry in entries.items()] == [
        ("fast", "pass", 1),
        ("baseline", "baseline", 2),
        ("broken", "error", None),
        ("slow", "dropped", None),
        ("late", "fail", None),
        ("cheat", "refused", None),
    ]
    assert entries["fast"]["score"] == pytest.approx(100 * (0.6 + 0.4 * (1 - math.exp(-1.3))))
    assert entries["late"]["score"] == pytest.approx(40 * 0.6)
    assert "broken: the engine did not start: ValueError: No memory is left" in table
    assert "slow: short: TTFT P99 is 1.00 s, over the limit" in table
    assert "speculative decoding" in table and "rules are the contest's" in table
    assert table.splitlines()[-1].startswith("PASS fast is the best variant")
    assert "variant 2 of 5: slow" in progress and "slow: tier short" in progress

    # The baseline, then slow in the shortest tier alone, then late and fast.
    assert [e["prompt_tokens"] for e in vllm.events("bench")] == [10, 30, 10, 10, 30, 10, 30]
    assert [e["env"]["EVERYTOKEN_KERNELS"] for e in vllm.events("serve")] == ["off"] * 5
    assert {"--temperature=0", "--num-warmups=2"} <= set(vllm.events("bench")[0]["argv"])
    _, output, _ = sweeper.run("out/baseline out/fast --gate gate.toml --json", env, "compare")
    assert json.loads(output)["score"] == pytest.approx(entries["fast"]["score"])


def test_a_gain_must_be_more_than_the_baselines_own_drift(sweeper, vllm):
    line = "m --out out --gate gate.toml --requests 8 --tier short --block-size 32"
    env = vllm.environment(FAKE_BUSY="1")
    _, table, _ = sweeper.run(line, env)
    assert sweeper.entries()["block-32"]["rank"] == 1
    assert "not steady: the baseline's own tokens/s in tier short moved by +71.4%" in table
    assert table.splitlines()[-1] == "PASS keep the baseline: block-32's lead is within noise"
    assert (sweeper.run(line, env)[1], len(vllm.events("bench"))) == (table, 3)

    _, table, _ = sweeper.run(f"{line} " + variant("fast", slowdown='{"10": 0.5}'), env)
    assert table.splitlines()[-1].startswith("PASS fast is the best variant")
    assert len(vllm.events("bench")) == 5  # the control follows the new variant


def test_block_sizes_that_come_to_784_are_identical_and_not_measured(sweeper, vllm):
    line = f"{BASE} --tier short --block-size 16,32,64,1024 --json"
    status, output, _ = sweeper.run(line, vllm.environment(FAKE_PAGE="784"))
    ranking = json.loads(output)
    assert (status, ranking["best"]) == (0, "baseline")
    assert [
        (e["name"], e["configuration"]["block_size"], e["identical_to"], e["rank"])
        for e in ranking["variants"]
    ] == [
        ("baseline", 784, None, 1),
        ("block-1024", 1024, None, 2),
        *((f"block-{size}", 784, "baseline", None) for size in (16, 32, 64)),
    ]
    assert len(vllm.events("bench")) == 2


@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_an_interrupted_sweep_goes_on_where_it_was(sweeper, vllm, name):
    line, env = f"{BASE} " + variant("a", bench='{"30": "hang"}'), vllm.environment()
    with sweeper.start(line, env) as process:
        try:
            wait_until(lambda: len(vllm.events("bench")) == 4 or process.poll() is not None)
            assert "another sweep is running" in sweeper.run(line, env)[2]
        finally:
            process.send_signal(signal.Signals[name])
        _, progress = process.communicate(timeout=60)
    if name == "SIGINT":
        assert (process.returncode, vllm.survivors()) == (2, [])
        assert progress.endswith("interrupted. The same command goes on from here\n")
    wait_until(lambda: not vllm.survivors())

    vllm.path.with_name("events.jsonl.release").touch()
    status, table, _ = sweeper.run(line, env)
    assert (status, len(vllm.events("serve")), len(vllm.events("bench"))) == (0, 3, 5)
    assert not list(sweeper.folder.glob("out/a/.*"))
    assert sweeper.run(line, env)[:2] == (0, table)
    assert len(vllm.events("serve")) == 3

    for other, message in [
        (f"{line} --requests 9 -- --seed 1", "other settings (--requests, vLLM flags)"),
        (f"{BASE} --variant 'a: --seed 1'", "out/a holds another variant's results"),
    ]:
        status, _, error = sweeper.run(other, env)
        assert status == 2 and message in error


def test_each_way_that_a_variant_can_die_is_survived(sweeper, vllm):
    fates = ("kill", "crash", "refuse")
    variants = " ".join(variant(fate, bench=json.dumps({"10": fate})) for fate in fates)
    line = f"{BASE} --tier short {variants} --variant same:"
    status, table, _ = sweeper.run(line, vllm.environment())
    assert status == 1  # a copy of the baseline is no variant that passes
    assert "kill: the engine died: it was killed by SIGKILL" in table
    assert "crash: `vllm bench serve` failed in tier short: ImportError: Please install" in table
    assert "refuse: short: none of the candidate's 8 requests completed" in table
    assert table.splitlines()[-1] == "FAIL no variant passes the gate"


@pytest.mark.parametrize(
    ("variables", "options", "message"),
    [
        ({"FAKE_START": "fail"}, "", "baseline: the engine did not start: ValueError"),
        ({"FAKE_START": "hang"}, "--timeout 1", "baseline: the engine was not ready after 1 s"),
        ({"FAKE_BENCH": '{"10": "hang"}'}, "--timeout 10", "no request ended in 10 s"),
        ({"FAKE_BENCH": '{"10": "refuse"}'}, "", "no request completed in tier short"),
        ({}, "-- --max-model-len 512", "no tier can be run: tier short is left out"),
    ],
)
def test_without_a_baseline_nothing_is_ranked(sweeper, vllm, variables, options, message):
    status, output, progress = sweeper.run(f"{BASE} {options}", vllm.environment(**variables))
    assert (status, output) == (2, "")
    assert message in progress.splitlines()[-1]


def test_a_corrected_command_may_use_the_same_folder(sweeper, vllm):
    line, env = f"{BASE} --tier short --block-size 16", vllm.environment()
    assert sweeper.run(f"{line} -- --max-model-len 512", env)[0] == 2
    assert sweeper.run(line, env)[0] == 0
    assert sweeper.entries()["block-16"]["identical_to"] == "baseline"


def test_the_users_prompts_are_sorted_into_tiers(sweeper, vllm):
    lengths = [25, 3, 50, 5, 5, 900]
    lines = [json.dumps({"prompt": "word " * length}) for length in lengths]
    (sweeper.folder / "p.jsonl").write_bytes(("\ufeff" + "\r\n\r\n".join(lines)).encode())
    line = f"{BASE} --prompts p.jsonl --block-size 16 --output-tokens 8 -- --max-model-len 512"
    status, table, _ = sweeper.run(line, vllm.environment())
    results = (sweeper.folder / f"out/baseline/tier-{tier}.json" for tier in ("short", "long"))
    assert [json.loads(file.read_text())["input_lens"] for file in results] == [[3, 5], [25]]
    assert status == 0
    assert "1 prompt(s) are left out: they do not fit the engine's 512 tokens" in table
    assert "1 prompt(s) are left out: they are in no tier" in table
    assert "the baseline breaks the rules: --max-model-len 512 is locked" in table


def test_accuracy_scales_the_score_and_can_be_added_later(sweeper, vllm):
    rows = [{"input": f"Q{n}?", "context": "France.", "answers": ["Paris"]} for n in range(25)]
    (sweeper.folder / "hotpotqa.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with (sweeper.folder / "gate.toml").open("a") as gate:
        gate.write('[accuracy]\ntasks = ["hotpotqa"]\n')
    variants = f"{variant('worse', wrong='Q7?')} {variant('ruined', wrong='Q1')}"
    line, env = f"{BASE} --tier short {variants}", vllm.environment()
    sweeper.run(line, env)
    assert [entry["score"] for entry in sweeper.entries().values()] == [24, 24, 24]

    line += " --accuracy-data hotpotqa.jsonl --accuracy-length 512"
    status, table, _ = sweeper.run(line, env)
    entries = sweeper.entries()
    assert (status, len(vllm.events("bench"))) == (0, 3)
    assert entries["worse"]["score"] == pytest.approx(24 * 0.90)  # a drop of 4%
    assert (entries["ruined"]["status"], entries["ruined"]["score"]) == ("fail", 0)
    assert "ruined: accuracy: hotpotqa fell by 44.0%" in table
    assert "0.9000" in table

    asked = len(vllm.events("chat"))
    sweeper.run(f"{line} --accuracy-samples 5", env)  # the first five, which `worse` gets right
    assert (sweeper.entries()["worse"]["score"], len(vllm.events("chat"))) == (24, asked)


def test_auto_and_all_are_both_measured_though_they_name_the_same_kernels(sweeper, vllm):
    line = f"{BASE} --tier short --kernels auto,all --variant 'again: EVERYTOKEN_KERNELS=all'"
    main = sweeper.folder / "fake/site/vllm/entrypoints/cli/main.py"
    said = "print('everytoken: kernels in use: linear, fusions', flush=True)\n"
    main.write_text(said + main.read_text())
    sweeper.run(line, vllm.environment())
    statuses = {name: entry["status"] for name, entry in sweeper.entries().items()}
    assert [statuses[name] for name in ("kernels-auto", "kernels-all", "again")] == [
        "pass",
        "pass",
        "identical",
    ]


def test_under_service_variants_rank_by_speed_and_no_rule_applies(sweeper, vllm):
    gate = sweeper.folder / "gate.toml"
    gate.write_text('base = "service"\n' + gate.read_text())
    variants = [
        variant("slow", slowdown='{"10": 1.3}'),
        variant("fast", slowdown='{"10": 0.5}'),
        "--variant 'drafts: --speculative_config.method=ngram'",
    ]
    line = f"{BASE} --tier short --requests 20 {' '.join(variants)}"
    status, table, _ = sweeper.run(line, vllm.environment())
    found = [(name, entry["status"], entry["score"]) for name, entry in sweeper.entries().items()]
    assert found == [
        ("fast", "pass", None),
        ("baseline", "baseline", None),
        ("drafts", "pass", None),
        ("slow", "fail", None),
    ]
    assert status == 0 and "+100.0%" in table and "PASS fast is the best variant" in table


def test_the_best_variant_is_within_a_limit_that_the_baseline_breaks(sweeper, vllm):
    limits = "gap_p99_s = 0.015\nttft_p50_ratio = inf\nthroughput_drop = 1"
    (sweeper.folder / "gate.toml").write_text(f"[limits]\n{limits}")
    line = f"{BASE} --tier 0-4K --requests 20 {variant('paced', gap_s='0.01', ttft_s='0.7')}"
    status, table, _ = sweeper.run(line, vllm.environment())
    assert [entry["longest_gap_s"] for entry in sweeper.entries().values()] == [0.02, 0.01]
    assert status == 0 and "baseline: 0-4K: Longest gap P99 is 20" in table
    assert "PASS paced is the fastest variant within the gate" in table


def test_a_recording_is_the_load(sweeper, vllm):
    tenants = ["a"] * 20 + ["b"] * 5
    whole = {"stream": False, "messages": [{"content": "Capital?"}]}
    recorded = [request(n, at=n / 100, body=whole, tenant=name) for n, name in enumerate(tenants)]
    write(sweeper.folder / "prod", recorded)
    loose = "duration_p50_ratio = inf\nduration_p99_ratio = inf\nthroughput_drop = 1\n"
    (sweeper.folder / "gate.toml").write_text(f'base = "service"\n[limits]\n{loose}')
    timed = "m --out out --gate gate.toml --replay prod --block-size 32"
    line = f"{timed} --concurrency 1"  # a timed replay gives no verdict if the machine delays it
    status, table, progress = sweeper.run(f"{line} --tenant a", vllm.environment())
    assert status == 0, table + progress
    comparison = sweeper.entries()["block-32"]["comparison"]
    assert (comparison["verdict"], comparison["paired_by"]) == ("pass", "replay_of")
    assert (len(vllm.events("serve")), len(vllm.events("chat"))) == (3, 60)  # with the control

    assert sweeper.run(f"{line} --tenant a", vllm.environment())[:2] == (0, table)
    assert len(vllm.events("serve")) == 3
    assert sweeper.run("out/baseline out/block-32 --gate gate.toml", None, "compare")[0] == 0
    assert "other settings (--replay)" in sweeper.run(line, vllm.environment())[2]
    line = f"{timed} --out few --tenant b --no-control"
    status, table, _ = sweeper.run(line, vllm.environment())
    assert status == 2 and table.splitlines()[-1].startswith("UNKNOWN too little evidence")
    timed_traces = traces.read(sweeper.folder / "few/block-32/traces")
    assert [each.labels["replay_load"] for each in timed_traces] == ["recorded"] * 5


def test_a_paced_variant_tells_the_engine_each_tenants_share(sweeper, vllm):
    body = {"messages": [{"content": "Hi"}], "stream": False}
    names = ["a", "b", None]
    write(sweeper.folder / "prod", [request(n, body=body, tenant=n) for n in names])
    line = "m --out out --replay prod --max-gap 0.1 --no-control --concurrency 1"
    sweeper.run(f"{line} --tenant-weight b=3", vllm.environment())
    keys = [event["env"].get("EVERYTOKEN_STEPS_KEY") for event in vllm.events("serve")]
    shares = [event["share"] and event["share"].split()[1] for event in vllm.events("chat")]
    assert list(map(bool, keys)) == [False, True]
    assert shares[:3] == [None] * 3 and set(shares[3:]) == {"1.0", "3.0", None}
    assert "other settings" in sweeper.run(f"{line} --tenant-weight b=2", vllm.environment())[2]
