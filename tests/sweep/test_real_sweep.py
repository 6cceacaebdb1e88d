"""A small sweep of real vLLM on the CPU, driven by the real `vllm bench serve`."""

import json
import subprocess

import pytest

from everytoken import traces
from everytoken.drive.sweep.bench import bench_command
from everytoken.drive.sweep.plan import Load
from everytoken.drive.sweep.prompts import TierPrompts
from everytoken.launch.command import plan_launch
from tests.replay.recordings import post
from tests.support.real_engine import MODEL, engine_environment

pytestmark = pytest.mark.engine

# Timings on a busy machine must not decide the outcome.
NO_LATENCY_LIMITS = "[limits]\nttft_p99_ratio = inf\ntpot_p99_ratio = inf\n"
TEXT = "The lighthouse keeper counted the ships that passed, and wrote each name in a book."


def test_a_real_sweep(sweeper):
    with (sweeper.folder / "gate.toml").open("a") as gate:
        gate.write(NO_LATENCY_LIMITS)
    (sweeper.folder / "text.txt").write_text(TEXT)
    line = f"{MODEL} --out out --gate gate.toml --tier long --requests 3 --output-tokens 4"
    line += " --no-control"  # which would only be one more start of the same engine
    # The CPU engine's own block size is 128. It uses no kernel, and cannot run three workers.
    line += " --block-size 32,128 --kernels auto --variant 'split: -tp 3' --perplexity text.txt"
    status, table, progress = sweeper.run(line, engine_environment())
    assert status == 0, table + progress

    entries = sweeper.entries()
    assert {
        name: (entry["status"], entry["configuration"] and entry["configuration"]["block_size"])
        for name, entry in entries.items()
    } == {
        "baseline": ("baseline", 128),
        "block-32_kernels-auto": ("pass", 32),
        "block-128_kernels-auto": ("identical", 128),
        "split": ("error", None),
    }
    assert "The CPU engine runs one worker" in entries["split"]["reasons"][0]
    comparison = entries["block-32_kernels-auto"]["comparison"]
    assert comparison["tiers"]["long"]["candidate"] == {"requests": 3, "completed": 3}
    assert (comparison["outputs"]["paired"], comparison["outputs"]["changed"]) == (3, 0)
    assert abs(comparison["accuracy"]["perplexity"]["change"]) < 1e-3

    # Every request went through the proxy, the two warm-ups too.
    read = traces.read(sweeper.folder / "out/block-32_kernels-auto/traces")
    assert [(trace.outcome, trace.output_tokens) for trace in read] == [("ok", 4)] * 5


@pytest.mark.both_vllms
def test_the_real_benchmark_takes_the_users_prompts(real_engine, tmp_path):
    launch = plan_launch(MODEL, [], None, engine_environment())
    prompts = TierPrompts(prompts=[TEXT, "Say «hi».\nThen stop."])
    load = Load(output_tokens=3, warmups=0)
    command = bench_command(launch, real_engine.url, load, prompts, 0, tmp_path)
    subprocess.run(command, cwd=tmp_path, env=launch.env, check=True)
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["completed"], result["output_lens"][0]) == (2, 3)
    # As written: 0.18.1 counts the text itself, and 0.35 takes the engine's count of the message.
    forms = ({"prompt": TEXT}, {"messages": [{"role": "user", "content": TEXT}]})
    counts = [post(real_engine.url, "/tokenize", form).json()["count"] for form in forms]
    assert result["input_lens"][0] in counts
    assert result["input_lens"][1] < result["input_lens"][0]
