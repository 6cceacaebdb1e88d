"""A published pair of runs on a DCU keeps its score, in a clone that has none of their files."""

import json

from pytest import approx

from tests.support.command import everytoken

KEYS = ("duration", "total_input_tokens", "total_output_tokens", "p99_ttft_ms", "p99_tpot_ms")
# From the results in the public repository cspool/ty-xiandao-cup-cont: 50 requests in each tier.
RUNS = {
    "stock": [
        (1020.917, 315769, 12463, 4792.5, 68.96),
        (1553.779, 664763, 13690, 24886.2, 70.37),
        (2181.750, 1078097, 11760, 28740.8, 71.82),
    ],
    "tuned": [
        (984.149, 315769, 12579, 3459.8, 68.44),
        (1293.894, 664763, 13637, 10020.3, 69.39),
        (1496.209, 1078097, 11055, 15255.0, 70.40),
    ],
}


def test_the_tuned_run_scores_69_57_and_the_stock_run_fails_against_it(tmp_path):
    for name, tiers in RUNS.items():
        (tmp_path / name).mkdir()
        for number, figures in enumerate(tiers):
            result = dict(zip(KEYS, figures, strict=True), completed=50, num_prompts=50)
            (tmp_path / name / f"{number}.json").write_text(json.dumps(result))
    forward = everytoken(
        "compare", tmp_path / "stock", tmp_path / "tuned", "--json", "--gate=contest"
    )
    assert (forward.code, forward.json["score"]) == (0, approx(69.57, abs=0.005))
    backward = everytoken(
        "compare", tmp_path / "tuned", tmp_path / "stock", "--json", "--gate=contest"
    )
    assert backward.code == 1
    assert [each.split(" P99")[0] for each in backward.json["reasons"]] == [
        "8-16K: TTFT",
        "16-32K: TTFT",
    ]
