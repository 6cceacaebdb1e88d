"""What a program written against a release relies on still holds, and what it stored still opens.

The files under `releases/` were written by those releases, through `record.py`. Never edit them to
make a test pass: mend the code.
"""

import json
import shutil
from pathlib import Path

import msgspec
import pytest
from pytest import approx

from everytoken import traces
from tests.promises import interface

RELEASES = sorted(Path(__file__).with_name("releases").iterdir())
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def load(path):
    return json.loads(path.read_text())


def assert_kept(release, subject, facts):
    assert not sorted({*load(release / "interface.json")[subject]} - facts)


@pytest.fixture
def shell(release, tmp_path):
    return interface.Shell(shutil.copytree(release, tmp_path / "stored"), tmp_path / "vllm")


def test_options_and_their_variables(release):
    commands = {fact.split()[0] for fact in load(release / "interface.json")["options"]}
    assert_kept(release, "options", interface.observe_options(commands))


def test_routes_metrics_the_request_log_and_trace_keys(release, tmp_path):
    assert_kept(release, "proxy", interface.observe_proxy(tmp_path / "traces"))


@pytest.mark.slow
@pytest.mark.parametrize("line", interface.COMMANDS, ids=lambda line: line[:60])
def test_exit_codes_and_json_keys(release, shell, line):
    if line not in load(release / "interface.json"):
        pytest.skip("the command is newer than this release")
    assert_kept(release, line, shell.observe(line))


def assert_holds(new, old):
    """`new` has all that `old` has, and perhaps more keys."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_holds(new[key], value)
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_holds(*pair)
    else:
        assert new == old


def test_traces_open_whole(release, shell):
    [file] = (release / "traces").iterdir()
    written = [json.loads(line) for line in file.read_text().splitlines()]
    read = [msgspec.json.decode(msgspec.json.encode(each)) for each in traces.read(file)]
    assert_holds(read, written)
    tiers = json.loads(shell.run("report traces --json").stdout)["tiers"].values()
    assert sum(tier["requests"] for tier in tiers) == len(written)
    served = [each for each in written if each["outcome"] == "ok"]
    assert sum(tier["output_tokens"] for tier in tiers) == sum(
        each["output_tokens"] for each in served
    )


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.fixture(params=["shape", "full"])
def mode(release, request):
    if not (release / request.param).exists():
        pytest.skip("capture is newer than this release")
    return request.param


def test_recorded_and_replayed_traces_open_whole(release, mode):
    for folder in (release / mode, release / f"{mode}-replayed"):
        [file] = folder.glob("*.jsonl")
        read = [msgspec.json.decode(msgspec.json.encode(each)) for each in traces.read(folder)]
        assert_holds(read, json_lines(file.read_text()))


@pytest.mark.slow
def test_captures_give_the_same_export_and_replay(release, shell, mode):
    exported = json_lines(shell.run(f"export {mode} --format mooncake").stdout)
    assert_holds(exported, json_lines((release / f"{mode}-mooncake.jsonl").read_text()))
    facts, prompts = interface.observe_replay(shell, mode, "again")
    assert_kept(release, f"replay {mode}", facts)
    assert prompts == load(release / f"{mode}-prompts.json")


@pytest.mark.parametrize("mode", ["full"], indirect=True)
def test_captures_give_the_same_episodes(release, mode):
    read = [msgspec.to_builtins(episode) for episode in traces.episodes(release / mode)]
    assert_holds(read, json_lines((release / "episodes.jsonl").read_text()))


def test_an_accuracy_result_keeps_its_scores(release, shell):
    judged = json.loads(shell.run("compare accuracy.json accuracy.json --json").stdout)
    scores = {name: task["baseline"] for name, task in judged["accuracy"]["tasks"].items()}
    stored = load(release / "accuracy.json")["tasks"]
    assert scores == approx({name: task["score"] for name, task in stored.items()})


@pytest.mark.slow
def test_a_sweep_resumes_with_nothing_to_measure_and_its_gate_gives_the_same_scores(release, shell):
    def scores(ranking):
        return {each["name"]: (each["rank"], each["score"]) for each in ranking["variants"]}

    ranking = json.loads(shell.run(interface.SWEEP).stdout)
    assert not shell.vllm.events("serve")
    assert scores(ranking) == scores(load(release / "sweep/ranking.json"))
