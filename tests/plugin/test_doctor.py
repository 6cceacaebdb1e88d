import importlib.metadata
import json
import os
import subprocess
import sys

import msgspec
import pytest
import torch

pytestmark = [pytest.mark.slow, pytest.mark.engine]


def doctor(cache, *flags, **env):
    command = [sys.executable, "-m", "everytoken", "doctor", *flags]
    env = os.environ | {"VLLM_CACHE_ROOT": str(cache), **env}
    return subprocess.run(command, env=env, cwd=cache, capture_output=True, text=True)


def test_it_shows_what_servers_chose_on_this_machine(tmp_path):
    from everytoken_engine.tuning.store import SavedChoice, machine
    from everytoken_engine.tuning.trial import Result

    results = [
        Result("linear", "8x8 1", None, 0.0025, 10.0, 12.5),
        Result("fusions", "rotary", "it is wrong here", 0.5, wrong=True),
    ]
    (tmp_path / "everytoken").mkdir()
    earlier_release, other_card = machine() | {"kernels": "0"}, machine() | {"card": "old"}
    for model, where in [("this-model", earlier_release), ("other-model", other_card)]:
        saved = msgspec.json.encode(SavedChoice(where, model, "timed", results))
        (tmp_path / "everytoken" / f"choice-{model}.json").write_bytes(saved)
    done = doctor(tmp_path)
    rows = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert done.returncode == 1, done.stderr
    assert f"torch {torch.__version__}" in rows and "this-model (timed)" in rows
    assert "linear 8x8 1 2.5e-03 10.0 12.5 1.25x on" in rows
    assert "fusions rotary 5.0e-01 stock: it is wrong here" in rows
    assert "other-model" not in done.stdout


@pytest.mark.both_vllms
def test_without_a_saved_choice_it_tries_the_card_if_there_is_one(tmp_path):
    done = doctor(tmp_path, "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["machine"]["vllm"] == importlib.metadata.version("vllm")
    assert len(report["choices"]) == torch.cuda.is_available()
    losses = [each["off"] for choice in report["choices"] for each in choice["results"]]
    assert all("slower" in loss or "decode needs" in loss for loss in filter(None, losses))


def test_a_relative_cache_is_where_a_server_would_put_it(tmp_path):
    done = doctor(tmp_path, "--json", VLLM_CACHE_ROOT="./cache")
    assert json.loads(done.stdout)["folder"] == str(tmp_path / "cache" / "everytoken")


def test_a_mistyped_variable_is_named(tmp_path):
    done = doctor(tmp_path, EVERYTOKEN_KERNELS="fast")
    assert done.returncode == 2 and "EVERYTOKEN_KERNELS has 'fast'" in done.stderr
