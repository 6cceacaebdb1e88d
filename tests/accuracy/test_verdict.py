"""How `compare` turns two accuracy results into the final score."""

import json

import pytest
from pytest import approx

from tests.support.command import everytoken
from tests.support.runs import tiered, write

TASKS = ("hotpotqa", "gov_report", "retrieval", "aggregation")


@pytest.fixture
def run(tmp_path):
    """A run's folder. Of 100 answers a task, `hotpotqa` has some wrong and some failed."""

    def make(name, *, wrong=0, failed=0, tasks=TASKS, first=0, perplexity=None, tops="abcd"):
        folder = write(tmp_path / name / "traces.jsonl", tiered()).parent
        for task in tasks:
            predictions = [str(first + number) for number in range(100)]
            if task == "hotpotqa":
                predictions[: wrong + failed] = ["no"] * wrong + [None] * failed
            rows = [{"prediction": p, "gold": [str(first + n)]} for n, p in enumerate(predictions)]
            write(tmp_path / f"{name}-answers" / f"{task}.jsonl", rows)
        everytoken("accuracy", tmp_path / f"{name}-answers", "--out", folder / "accuracy")
        if perplexity:
            file = folder / "accuracy" / "accuracy.json"
            found = {"value": perplexity, "tokens": 4, "text_hash": "t", "top_tokens": list(tops)}
            file.write_text(json.dumps(json.loads(file.read_text()) | {"perplexity": found}))
        return folder

    return make


def compare(*arguments):
    return everytoken("compare", "--gate=contest", *arguments, "--json").json


@pytest.mark.parametrize(
    ("wrong", "coefficient"),
    [(0, 1), (1, 1), (2, 0.97), (3, 0.94), (4, 0.9), (5, 0.9), (6, 0.85), (10, 0.85), (11, 0)],
)
def test_the_steps(run, wrong, coefficient):
    result = compare(run("a"), run("b", wrong=wrong))
    assert result["accuracy"]["tasks"]["hotpotqa"]["coefficient"] == coefficient
    assert (result["speed_score"], result["score"]) == approx((60, 60 * (3 + coefficient) / 4))
    assert result["verdict"] == ("pass" if coefficient else "fail")


def test_a_rise_earns_nothing(run):
    assert compare(run("a", wrong=50), run("b"))["score"] == approx(60)


@pytest.mark.parametrize(("failed", "verdict"), [(1, "pass"), (2, "fail"), (100, "fail")])
def test_failed_requests_are_no_drop_but_cannot_hide_one(run, failed, verdict):
    result = compare(run("a"), run("b", failed=failed))
    assert result["verdict"] == verdict and not result["accuracy"]["tasks"]["hotpotqa"]["drop"]


def test_a_task_missing_from_the_candidate_fails(run):
    reasons = compare(run("a"), run("b", tasks=TASKS[:3]))["reasons"]
    assert reasons == ["accuracy: the candidate has no answer in aggregation"]


def test_a_task_that_neither_has_is_left_out_unless_required(run, tmp_path):
    runs = run("a", tasks=TASKS[:2]), run("b", tasks=TASKS[:2], wrong=2)
    result = compare(*runs)
    assert result["accuracy"]["coefficient"] == approx(0.985)
    assert any("lacks retrieval, aggregation" in warning for warning in result["warnings"])
    (tmp_path / "gate.toml").write_text("accuracy.required = true")
    assert compare(*runs, "--gate", tmp_path / "gate.toml")["verdict"] == "fail"


def test_results_of_other_samples_are_not_compared(run):
    everytoken("compare", run("a"), run("b", first=1000)).refused("no hotpotqa sample in common")


def test_one_result_alone_is_not_judged_and_is_named(run):
    result = compare(run("a"), run("b") / "traces.jsonl")
    assert result["accuracy"] is None and "accuracy is not judged" in result["warnings"][-1]


def test_results_can_be_named_or_judged_alone(run, tmp_path):
    folders = [folder / "accuracy" for folder in (run("a"), run("b", wrong=20))]
    traces = tmp_path / "a" / "traces.jsonl"
    assert compare(traces, traces, "--accuracy", *folders)["score"] == approx(45)
    files = [folder / "accuracy.json" for folder in folders]
    ran = everytoken("compare", *files, "--html", tmp_path / "page.html")
    assert ran.code == 1 and "FAIL accuracy coefficient 0.7500" in ran.out
    assert "hotpotqa fell by 20.0%" in (tmp_path / "page.html").read_text()
    # A folder whose traces are lost must not pass on accuracy alone.
    everytoken("compare", *folders).refused("two accuracy.json files")
    everytoken("compare", files[0], traces).refused(traces, "not a result")


@pytest.mark.parametrize(("value", "verdict"), [(10.05, "pass"), (10.06, "fail"), (None, "fail")])
def test_a_gate_can_limit_perplexity(run, tmp_path, value, verdict):
    (tmp_path / "gate.toml").write_text('base = "contest"\naccuracy.perplexity_rise = 0.005')
    runs = run("a", perplexity=10.0), run("b", perplexity=value, tops="abcx")
    result = compare(*runs, "--gate", tmp_path / "gate.toml")
    assert result["verdict"] == verdict
    if value:
        assert result["accuracy"]["perplexity"]["top1_agreement"] == 0.75


@pytest.mark.parametrize(
    ("change", "words"), [({"schema": 2}, "upgrade everytoken"), ({"tasks": []}, "damaged")]
)
def test_a_faulty_result_is_named(run, change, words):
    runs = run("a"), run("b")
    file = runs[1] / "accuracy" / "accuracy.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    everytoken("compare", *runs).refused(file, words)
