"""The examples of docs/python.md, run as they are written."""

import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from tests.explain.scheduler import Sent, serve, streams, write

PAGE = (Path(__file__).parents[2] / "docs/python.md").read_text()
FIRST, DUCKDB = re.findall(r"```python\n(.*?)```", PAGE, re.S)


@pytest.fixture(autouse=True)
def run(tmp_path, monkeypatch):
    *traces, gone = serve([*streams(output=20, tenant="b"), Sent("gone", 1, tenant="a")])
    traces += [replace(gone, outcome="cancelled"), replace(gone, id="next-day", started_at=1.9e9)]
    monkeypatch.chdir(tmp_path)
    return write(tmp_path / "runs/prod", traces)


def test_the_first_example(capsys):
    exec(FIRST, {})
    assert capsys.readouterr().out == "gone a None\n"


def test_a_day_in_duckdb(run):
    pytest.importorskip("duckdb")
    (run / "open.jsonl").write_text('{"schema":1,"id":"cut sho')
    exec(DUCKDB, names := {})
    assert [row[:3] for row in names["by_tenant"].fetchall()] == [("a", 1, 5), ("b", 3, 60)]
