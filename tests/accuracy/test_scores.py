import json
import re
from collections import Counter

import pytest
from pytest import approx

from everytoken.drive.accuracy.generate import generate
from everytoken.drive.accuracy.metrics import rouge_l, same_multiset, token_f1
from tests.support.command import PUBLISHED, everytoken, needs_published
from tests.support.runs import write


@needs_published
@pytest.mark.slow
def test_the_published_scores():
    tasks = everytoken("accuracy", PUBLISHED / "answers", "--json").json["tasks"]
    expected = {"hotpotqa": 77.96, "gov_report": 32.97, "retrieval": 100, "aggregation": 100}
    assert {name: task["score"] for name, task in tasks.items()} == approx(expected, abs=0.005)


@pytest.mark.parametrize(
    ("prediction", "references", "score"),
    [
        ("The Eiffel Tower.", ["eiffel tower"], 1),
        ("tower in Paris", ["eiffel tower"], 2 / 5),
        ("no no no", ["no"], 1 / 2),
        ("Paris", ["Rome", "Paris"], 1),
        ("", ["Paris"], 0),
    ],
)
def test_token_f1(prediction, references, score):
    assert token_f1(prediction, references) == approx(score)


@pytest.mark.parametrize(
    ("prediction", "score"),
    [("w x y z", 1), ("w y q", 4 / 7), ("z y x w", 1 / 4), ("y z. w x", 1), ("", 0), ("...", 0)],
)
def test_rouge_l(prediction, score):
    assert rouge_l(prediction, ["w x y z"]) == approx(score)


@pytest.mark.parametrize(
    ("prediction", "expected", "score"),
    [
        ('["dog", "cat"]', ["cat", "dog"], 1),
        ('```json\n["Dog", "cat"]\n```', ["cat", "dog"], 1),
        ("dog, cat.", ["cat", "dog"], 1),
        ("1. dog\n2. cat", ["cat", "dog"], 1),
        ("['dog', 'cat']", ["cat", "dog"], 1),
        ("dog,\xa0cat\uff0ccow", ["cat", "cow", "dog"], 1),
        ("dog", ["cat", "dog"], 0),
        ("dog, cat, cat", ["cat", "dog"], 0),
        ("dog, cat, cow", ["cat", "dog"], 0),
        ("The code is **1234567**.", ["1234567"], 1),
        ("12345678", ["1234567"], 0),
        ("1234567 or 7654321", ["1234567"], 0),
        ("", ["1234567"], 0),
    ],
)
def test_answers_match_as_multisets(prediction, expected, score):
    assert same_multiset(prediction, expected) == score


def test_generated_retrieval_holds_its_answer_once_at_every_depth():
    depths = []
    for sample in generate("retrieval", length=2048, count=20, seed=0):
        key = re.search(r"What is the code of the (.+?)\?", sample.prompt)[1]
        assert re.findall(rf"The code of the {key} is (\d+)", sample.prompt) == sample.gold
        depths.append(sample.prompt.index(sample.gold[0]) / len(sample.prompt))
    assert {int(depth * 5) for depth in depths} == {0, 1, 2, 3, 4}


@pytest.mark.parametrize("length", [512, 8192, 32_000])
def test_generated_aggregation_has_one_clear_answer(length):
    (sample,) = generate("aggregation", length=length, count=1, seed=0)
    words, counts = zip(
        *Counter(sample.prompt.split("\n\n")[1].split(", ")).most_common(11), strict=True
    )
    assert set(words[:10]) == set(sample.gold) and counts[9] >= 5 * counts[10]


@pytest.mark.parametrize("task", ["retrieval", "aggregation"])
def test_a_seed_decides_the_samples(task):
    samples = generate(task, length=600, count=3, seed=1)
    assert samples[:2] == generate(task, length=600, count=2, seed=1)
    assert samples[0] != samples[1] != generate(task, length=600, count=2, seed=2)[1]


ROWS = [{"prediction": "Paris", "gold": ["Paris"]}, {"prediction": "Rome", "gold": ["Oslo"]}]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + "\r\n\r\n".join(map(json.dumps, ROWS)),
        json.dumps(ROWS, indent=2),
        json.dumps(dict(enumerate(ROWS))),
        "\n".join(json.dumps({"pred": row["prediction"], "answers": row["gold"]}) for row in ROWS),
        json.dumps([{**row, "prediction": f"Hm.</think>{row['prediction']}"} for row in ROWS]),
    ],
    ids=["windows", "list", "opencompass", "longbench", "thinking"],
)
def test_saved_predictions_in_their_usual_forms(tmp_path, text):
    (tmp_path / "hotpotqa.json").write_text(text, "utf-8")
    assert everytoken("accuracy", tmp_path, "--json").json["tasks"]["hotpotqa"]["score"] == 50


def test_a_saved_failure_is_not_a_wrong_answer(tmp_path):
    rows = [ROWS[0], {"prediction": "", "gold": ["Oslo"], "error": "timed out"}]
    ran = everytoken("accuracy", write(tmp_path / "hotpotqa.jsonl", rows), "--json")
    task = ran.json["tasks"]["hotpotqa"]
    assert (ran.code, task["score"], task["errors"]) == (2, 100, {"timed out": 1})


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("hotpotqa.jsonl", "", "is empty"),
        ("hotpotqa.jsonl", json.dumps(ROWS[0]) + '\n{"prediction": "Ro', "line 2: the file is cut"),
        ("hotpotqa.jsonl", '\n{"prediction": "Rome"}', "line 2: hotpotqa needs the reference"),
        ("hotpotqa.jsonl", '{"input": "?", "answers": ["a"]}', "give a URL and --data"),
        ("hotpotqa.jsonl", "[1]", "row 1: expected a JSON object"),
        ("answers.jsonl", json.dumps(ROWS[0]), "give one --task"),
    ],
)
def test_faulty_predictions_are_named(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    everytoken("accuracy", tmp_path / name).refused(name, words)


UUID = "3f2a9c1e-7b44-4d0a-9e55-0c1d2e3f4a5b"


def ruler_rows(*predictions, outputs=(UUID,)):
    return [{"index": 0, "input": "?", "outputs": outputs, "pred": text} for text in predictions]


def tasks_of(*arguments):
    return everytoken("accuracy", *arguments, "--json").json["tasks"]


def test_rulers_predictions_score_by_substring_recall(tmp_path):
    folder = tmp_path / "synthetic" / "4096"
    write(folder / "data/cwe/validation.jsonl", [{"input": "?", "outputs": ["a"]}])
    write(folder / "pred/niah_single_1.jsonl", ruler_rows(f"The uuid for tall-fern is {UUID}."))
    write(folder / "pred/niah_multikey_1.jsonl", ruler_rows(UUID.upper(), "I cannot find it."))
    write(folder / "pred/cwe.jsonl", ruler_rows("1. Cat 2. cow", outputs=["cat", "dog"]))
    write(folder / "pred/fwe.jsonl", ruler_rows("dog and cat", outputs=["cat", "dog"]))
    write(folder / "pred/vt.jsonl", ruler_rows("a task of no gate"))
    found = {name: (task["metric"], task["score"]) for name, task in tasks_of(tmp_path).items()}
    assert found == {
        "retrieval": ("substring recall", approx(200 / 3)),
        "aggregation": ("substring recall", 75),
    }


def test_opencompasss_folder(tmp_path):
    def save(name, rows):
        write(tmp_path / "20260101_000000" / name, [dict(enumerate(rows))])

    save("predictions/qwen/LongBench_hotpotqa_0.json", ROWS[:1])
    save("predictions/qwen/LongBench_hotpotqa_1.json", ROWS[1:])
    save(
        "predictions/qwen/ruler_niah_single_1_4k.json", [{"prediction": "It is A7", "gold": ["a7"]}]
    )
    write(tmp_path / "20260101_000000/results/qwen/LongBench_hotpotqa.json", [{"score": 50.0}])
    scores = {name: task["score"] for name, task in tasks_of(tmp_path).items()}
    assert scores == {"hotpotqa": 50, "retrieval": 100}
    save("predictions/llama/LongBench_hotpotqa.json", ROWS)
    everytoken("accuracy", tmp_path).refused("several sets", "llama")


def test_two_metrics_are_never_mixed_or_compared(tmp_path):
    ruler = write(tmp_path / "a/niah_single_1.jsonl", ruler_rows("7", outputs=["7"]))
    contest = write(tmp_path / "b/retrieval_multi_point.jsonl", [{"prediction": "7", "gold": "7"}])
    for file in (ruler, contest):
        everytoken("accuracy", file, "--out", file.parent / "out")
    results = (file.parent / "out/accuracy.json" for file in (ruler, contest))
    everytoken("compare", *results).refused("substring recall", "multiset")
    contest.rename(ruler.with_name(contest.name))
    everytoken("accuracy", ruler.parent).refused("give one kind")


def test_it_says_where_the_contests_scorer_would_give_0(tmp_path):
    answers = [
        ("5765053", "5765053"),
        ("The number is 5765053", "5765053"),
        ("Cat", "cat"),
        ("X", "X"),
    ]
    rows = [{"prediction": prediction, "gold": gold} for prediction, gold in answers]
    file = write(tmp_path / "retrieval_multi_point.jsonl", rows)
    task = tasks_of(file)["retrieval"]
    assert (task["score"], task["contest_zeros"]) == (100, [2, 3])
    assert "would give 0 to row(s) 2, 3 of retrieval, and 50.00" in everytoken("accuracy", file).out
