"""The benchmark's scoring must be able to fail."""

import msgspec
import pytest

from benchmarks.explain.cases import CULPRIT, VICTIM
from benchmarks.explain.load import Run, Timed
from benchmarks.explain.score import of_blame, score
from tests.explain.scheduler import Sent, serve, write


@pytest.mark.parametrize(
    ("blamed_s", "absent", "expected"),
    [
        (10, [19.9, 20.1], [True, True]),
        (12.5, [19.9, 20.1], [True, False]),
        (7.5, [19.9, 20.1], [True, False]),
        (10, [19, 21], [False, True]),
    ],
)
def test_blame_must_match_a_saving_that_stands_out(blamed_s, absent, expected):
    found = of_blame(blamed=[blamed_s], present=[30, 30], absent=absent)
    assert [each.is_met for each in found] == expected


@pytest.mark.parametrize("has_steps", [True, False])
def test_a_folder_is_scored_by_its_steps(tmp_path, has_steps, capsys):
    loads = [
        [
            *(Sent(f"{run}-{n}", 100 * run + n, output=200, tenant=VICTIM) for n in range(5)),
            *[Sent(f"{run}-long", 100 * run + 2.5, 20_000, tenant=CULPRIT)] * (run % 2),
        ]
        for run in range(4)
    ]
    traces = serve([sent for load in loads for sent in load])
    write(tmp_path / "cpu/traces", traces, traces.steps if has_steps else traces.steps[:8])
    timed = {t.id: Timed(t.id, t.tenant, t.started_at, t.duration_s, 0, 0) for t in traces}
    runs = [Run("large", len(load) == 5, [timed[sent.id] for sent in load]) for load in loads]
    (tmp_path / "cpu/runs.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(runs))
    (tmp_path / "cpu/engine.log").touch()
    assert score(tmp_path) == has_steps, capsys.readouterr().out
