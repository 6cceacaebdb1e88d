"""Exit code 1 means judged and failed, and nothing else."""

import gzip
import json
import os
import subprocess
import sys

import pytest

from everytoken import files
from tests.support.command import everytoken
from tests.support.runs import bench, tiered, write


def run(*arguments, **more):
    command = [sys.executable, "-m", "everytoken", *map(str, arguments)]
    return subprocess.run(command, **{"stderr": subprocess.PIPE, "text": True, **more})


@pytest.fixture
def runs(tmp_path):
    return write(tmp_path / "a.jsonl", tiered()), write(tmp_path / "b.jsonl", tiered(ttft_s=9))


@pytest.mark.parametrize(("flags", "candidate"), [((), 0), (("--json",), 1)])
@pytest.mark.slow
def test_a_reader_that_leaves_does_not_change_the_verdict(runs, flags, candidate):
    reader, writer = os.pipe()
    os.close(reader)
    ran = run("compare", runs[0], runs[candidate], *flags, stdout=writer)
    os.close(writer)
    assert (ran.returncode, ran.stderr) == (candidate, "")


def test_closed_output_does_not_change_the_verdict(runs):
    assert run("compare", runs[0], runs[0], preexec_fn=lambda: os.close(1)).returncode == 0


@pytest.mark.parametrize("flags", [(), ("--json",)])
@pytest.mark.slow
def test_a_full_disk_is_2_with_one_line(runs, flags):
    with open("/dev/full", "w") as full:
        ran = run("compare", *runs, *flags, stdout=full)
    assert (ran.returncode, ran.stderr) == (
        2,
        "everytoken: cannot write the output: No space left on device\n",
    )


def test_a_refusal_that_cannot_be_said_is_still_2():
    with open("/dev/full", "w") as full:
        assert run("report", "absent", stderr=full).returncode == 2


def test_our_own_fault_is_2_with_one_line(runs, monkeypatch):
    monkeypatch.setattr("everytoken.cli.report.build_report", lambda *_, **__: 1 / 0)
    ran = everytoken("report", runs[0])
    ran.refused("everytoken's own", "ZeroDivisionError")
    assert ran.err.count("\n") == 1


def test_a_name_with_control_characters_stays_text(tmp_path):
    ran = everytoken("report", tmp_path / "a\x1b[2J\nPASS")
    assert ran.code == 2 and r"a\x1b[2J\nPASS" in ran.err


def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE_BYTES", 1 << 20)
    (file := tmp_path / "a.jsonl.gz").write_bytes(
        gzip.compress(b'{"schema":1,"id":"' + b"x" * (2 << 20))
    )
    everytoken("report", file).refused(file, "line 1", "limit of 1 MiB")


def test_a_file_past_the_limit_is_refused(tmp_path):
    file = write(tmp_path / "a.json", [bench(6000)])
    os.truncate(file, files.MAX_FILE_BYTES + 1)
    everytoken("report", file).refused(file, "limit of 512 MiB")


@pytest.mark.parametrize("depth", [100, 100_000])
def test_json_past_the_limit_of_nesting_is_refused(tmp_path, depth):
    text = json.dumps(bench(6000))[:-1] + f', "more": {"[" * depth}{"]" * depth}}}'
    (file := tmp_path / "a.json").write_text(text)
    everytoken("report", file).refused(file, "limit of 100 levels")
