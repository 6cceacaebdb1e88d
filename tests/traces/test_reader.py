import gzip
import json
import subprocess
import sys
from datetime import date, datetime, timezone
from pathlib import Path

import pytest

from everytoken import traces
from everytoken.store.folder import new_name

RELEASED = Path(__file__).with_name("schema-1.jsonl")
LINES = RELEASED.read_text().splitlines(keepends=True)


def test_the_public_names():
    names = ["Choice", "Episode", "ReadError", "ReadWarning", "Trace", "episodes", "read"]
    assert sorted(traces.__all__) == names
    assert {name for name in vars(traces) if not name.startswith("_")} == set(traces.__all__)


def test_a_released_file_opens_whole():
    for trace, line in zip(traces.read(RELEASED), LINES, strict=True):
        written = json.loads(line)
        assert isinstance(trace, traces.Trace)
        for choice, keys in zip(trace.choices, written.pop("choices"), strict=True):
            assert isinstance(choice, traces.Choice)
            assert {key: getattr(choice, key) for key in keys} == keys
        assert {key: getattr(trace, key) for key in written} == written


def test_folders_of_replicas_are_read_once_each_however_they_were_saved(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    (tmp_path / "a/1.jsonl.gz").write_bytes(gzip.compress("".join(LINES[:3]).encode()))
    (tmp_path / "b/1.jsonl").write_text("".join(LINES[3:]), "utf-16", newline="\r\n")
    assert list(traces.read(str(tmp_path), tmp_path / "b")) == list(traces.read(RELEASED))


def test_lines_are_read_only_when_asked_for(tmp_path):
    (tmp_path / "1.jsonl").write_text(LINES[0] + "rubbish\n")
    reader = traces.read(tmp_path)
    assert next(reader).id == json.loads(LINES[0])["id"]
    with pytest.raises(traces.ReadError, match="line 2: not a trace record"):
        next(reader)


def test_a_wrong_path_is_an_error_at_once(tmp_path):
    with pytest.raises(traces.ReadError, match="holds no traces"):
        traces.read(tmp_path)


def test_a_cut_line_is_a_warning(tmp_path):
    (tmp_path / "1.jsonl").write_text(LINES[0] + LINES[1][:200])
    with pytest.warns(traces.ReadWarning, match="line 2: the line is cut short"):
        assert len(list(traces.read(tmp_path))) == 1


def test_a_proxys_damaged_file_is_read_around_the_damage(tmp_path):
    damaged = b"\xff\xfd\0" + LINES[0].encode()[40:]
    (tmp_path / new_name(".jsonl")).write_bytes(damaged + LINES[1].encode() + damaged)
    (tmp_path / f"{new_name('.jsonl')}.gz").write_bytes(gzip.compress(LINES[2].encode())[:50])
    with pytest.warns(traces.ReadWarning) as caught:
        assert [trace.id for trace in traces.read(tmp_path)] == [json.loads(LINES[1])["id"]]
    assert "line 1: the line is damaged, and is left out, as are 1 more" in str(caught[0].message)
    assert "gzip data is cut" in str(caught[1].message)


def test_runs_are_found_at_any_depth_but_not_a_replay_inside_one(tmp_path):
    for number, folder in enumerate([".", "eu/1/a/b/c", "eu/1/a/b/c/replayed"]):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / "1.jsonl").write_text(LINES[number])
    (tmp_path / folder / "replay.json").write_text("{}")
    with pytest.warns(traces.ReadWarning, match="replayed is a replay inside a run"):
        assert list(traces.read(tmp_path)) == list(traces.read(RELEASED))[:2]


def test_a_period_and_a_tenant_choose_traces(tmp_path):
    noon = datetime(2026, 3, 1, 12, tzinfo=timezone.utc)
    rows = [{"started_at": noon.timestamp() + n, "tenant": "ab"[n % 2]} for n in range(6)]
    text = "".join(json.dumps(json.loads(LINES[0]) | row) + "\n" for row in rows)
    (tmp_path / "1.jsonl").write_text(text)

    def seconds(**chosen):
        return [each.started_at - noon.timestamp() for each in traces.read(tmp_path, **chosen)]

    assert seconds(since=noon.timestamp() + 1, until="2026-03-01T12:00:05Z", tenant="b") == [1, 3]
    assert seconds(since=noon, until=date(2026, 3, 3), tenant=["a", "c"]) == [0, 2, 4]
    assert seconds(until=noon) == []
    for wrong in ({"since": "soon"}, {"since": noon, "until": noon}, {"tenant": []}):
        with pytest.raises(traces.ReadError):
            seconds(**wrong)


def test_the_package_is_light():
    code = "import sys, everytoken.traces; print({'numpy', 'fastapi', 'httpx'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
