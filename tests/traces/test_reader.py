import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest

from everytoken import traces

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


def test_the_package_is_light():
    code = "import sys, everytoken.traces; print({'numpy', 'fastapi', 'httpx'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
