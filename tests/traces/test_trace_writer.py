import errno
import json
import os
import re
import resource
import shutil
import stat
import subprocess
import sys
import threading
import time
from pathlib import Path

import msgspec
import pytest
from prometheus_client import CollectorRegistry

from everytoken.errors import UserError
from everytoken.meter.record import Choice, Record
from everytoken.store import trace_writer
from everytoken.store.seal import is_sealed
from everytoken.store.trace_writer import TraceWriter

ROOT = Path(__file__).parents[2]


def record(name, tokens=3):
    choice = Choice(
        index=0,
        output_tokens=tokens,
        finish_reason="stop",
        chunk_at_us=[1000 * n for n in range(tokens)],
        chunk_tokens=[1] * tokens,
        chunk_kinds="c" * tokens,
        token_ids=list(range(tokens)),
    )
    return Record(
        id=str(name),
        started_at=1.5,
        endpoint="/v1/completions",
        model="m",
        stream=True,
        outcome="ok",
        duration_s=0.5,
        choices=[choice],
    )


class Writer:
    def __init__(self, folder, *, keep_ids=True, max_bytes=1 << 30):
        self.registry = CollectorRegistry()
        self.writer = TraceWriter(
            folder, keep_ids=keep_ids, max_bytes=max_bytes, registry=self.registry
        )
        self.sent = 0

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.writer.close()

    @property
    def counts(self):
        names = ("everytoken_traces_written_total", "everytoken_traces_dropped_total")
        return tuple(self.registry.get_sample_value(name) for name in names)

    def write(self, *records):
        """Returns once each of them is written or dropped."""
        for each in records:
            self.writer.ended(each)
        self.sent += len(records)
        wait_for(lambda: sum(self.counts) == self.sent)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def files(folder):
    return sorted(folder.glob("everytoken-*Z-????????.jsonl"))


def lines(folder):
    return [json.loads(line) for path in files(folder) for line in path.read_bytes().splitlines()]


def ids(folder):
    return [line["id"] for line in lines(folder)]


def total_bytes(folder):
    return sum(path.stat().st_size for path in files(folder))


def test_close_flushes_every_record_in_order(tmp_path):
    records = [record(n) for n in range(500)]
    with Writer(tmp_path) as writer:
        for each in records:
            writer.writer.ended(each)
    assert {line["schema"] for line in lines(tmp_path)} == {1}
    assert msgspec.convert(lines(tmp_path), list[Record]) == records
    assert writer.counts == (500, 0)


def test_a_run_without_requests_leaves_no_file(tmp_path):
    with Writer(tmp_path):
        pass
    assert os.listdir(tmp_path) == []


def test_ids_are_left_out_without_changing_the_shared_record(tmp_path):
    shared = record("a")
    with Writer(tmp_path, keep_ids=False) as writer:
        writer.write(shared)
    [choice] = lines(tmp_path)[0]["choices"]
    assert (choice["token_ids"], choice["chunk_at_us"]) == (None, [0, 1000, 2000])
    assert shared == record("a")


def test_a_new_folder_and_its_files_are_private(tmp_path):
    folder = tmp_path / "new" / "traces"
    umask = os.umask(0)
    try:
        with Writer(folder) as writer:
            writer.write(record("a"))
    finally:
        os.umask(umask)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, *files(folder))]
    assert modes == [0o700, 0o600]


@pytest.mark.parametrize(
    ("path", "cause"), [("file", "it is not a folder"), ("file/below", "Not a directory")]
)
def test_an_unusable_folder_is_refused(tmp_path, path, cause):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=f"cannot write traces to .*{path}: {cause}"):
        Writer(tmp_path / path)


def test_a_cap_of_zero_is_refused(tmp_path):
    with pytest.raises(UserError, match="above 0"):
        Writer(tmp_path, max_bytes=0)


@pytest.mark.parametrize("cap", [3000, 200_000])
def test_rotation_keeps_the_newest_under_the_cap_across_restarts(tmp_path, cap):
    for start in range(0, 900, 300):
        with Writer(tmp_path, max_bytes=cap) as writer:
            writer.write(*map(record, range(start, start + 300)))
        assert cap / 2 < total_bytes(tmp_path) <= cap
    kept = ids(tmp_path)
    assert kept == [str(n) for n in range(900 - len(kept), 900)]


def test_rotation_leaves_other_files_alone(tmp_path):
    others = [tmp_path / name for name in ("a.jsonl", "everytoken-baseline.jsonl", "notes.txt")]
    for path in others:
        path.write_text("x" * 10_000)
    link = tmp_path / "everytoken-20200101T000000.000000Z-00000000.jsonl"
    link.symlink_to(others[0])
    with Writer(tmp_path, max_bytes=5000) as writer:
        writer.write(*map(record, range(100)))
    assert writer.counts == (100, 0)
    assert all(path.read_text() == "x" * 10_000 for path in (*others, link))


def test_a_trace_larger_than_the_cap_costs_no_other(tmp_path):
    with Writer(tmp_path, max_bytes=5000) as writer:
        writer.write(record("before"), record("huge", tokens=5000), record("after"))
    assert ids(tmp_path) == ["before", "after"]
    assert writer.counts == (2, 1)


def test_proxies_share_the_cap_and_spare_each_others_open_file(tmp_path):
    cap = 128_000
    with Writer(tmp_path, max_bytes=cap) as quiet, Writer(tmp_path, max_bytes=cap) as busy:
        quiet.write(record("first"))
        busy.write(*map(record, range(1000)))
        quiet.write(record("second"))
    assert ids(tmp_path)[:2] == ["first", "second"]
    assert "0" not in ids(tmp_path)
    assert total_bytes(tmp_path) <= cap


def test_files_can_be_moved_away_between_runs(tmp_path):
    folder = tmp_path / "traces"
    with Writer(folder) as writer:
        writer.write(record("baseline"))
        folder.rename(tmp_path / "baseline")
        writer.write(record("deleted"))
        shutil.rmtree(folder)
        writer.write(record("candidate"))
    assert (ids(tmp_path / "baseline"), ids(folder)) == (["baseline"], ["candidate"])


def test_a_write_cut_short_leaves_whole_lines_and_writing_resumes(tmp_path, monkeypatch, caplog):
    write, room = os.write, 100

    def fill_up(descriptor, data):
        nonlocal room
        if threading.current_thread().name != "traces":
            return write(descriptor, data)
        if not room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        count, room = write(descriptor, data[:room]), 0
        return count

    with Writer(tmp_path) as writer:
        writer.write(record("before"))
        with monkeypatch.context() as patch:
            patch.setattr(os, "write", fill_up)
            writer.write(record("cut"))
            writer.write(record("lost"))
        writer.write(record("after"))
    assert ids(tmp_path) == ["before", "after"]
    assert writer.counts == (2, 2)
    assert caplog.text.count("No space left on device") == 1


def test_a_stuck_disk_blocks_no_request_and_fills_no_memory(tmp_path, monkeypatch):
    write, stuck, freed = os.write, threading.Event(), threading.Event()

    def hang(descriptor, data):
        if threading.current_thread().name == "traces":
            stuck.set()
            freed.wait(60)
        return write(descriptor, data)

    monkeypatch.setattr(os, "write", hang)
    monkeypatch.setattr(trace_writer, "_QUEUE_BYTES", 10_000)
    with Writer(tmp_path) as writer:
        writer.writer.ended(record("first"))
        assert stuck.wait(60)
        for n in range(200):
            writer.writer.ended(record(n))
        assert writer.counts[0] == 0
        assert 150 < writer.counts[1] < 200
        freed.set()
    assert writer.counts == (len(ids(tmp_path)), 201 - len(ids(tmp_path)))


ENDLESS = """
import sys, time, pathlib
from tests.traces.test_trace_writer import Writer, record
writer = Writer(pathlib.Path(sys.argv[1]))
while not writer.counts[1]:
    writer.writer.ended(record("a", 200))
    time.sleep(0.001)
"""


def test_whole_lines_read_after_a_kill_and_a_restart(tmp_path):
    with subprocess.Popen([sys.executable, "-c", ENDLESS, tmp_path], cwd=ROOT) as process:
        try:
            wait_for(lambda: total_bytes(tmp_path) > 100_000)
        finally:
            process.kill()
    with Writer(tmp_path) as writer:
        writer.write(record("restarted"))
    killed, restarted = (path.read_bytes().split(b"\n")[:-1] for path in files(tmp_path))
    assert {json.loads(line)["id"] for line in killed} == {"a"}
    assert [json.loads(line)["id"] for line in restarted] == ["restarted"]


def test_the_kernels_own_refusal_leaves_whole_lines(tmp_path):
    subprocess.run(
        [sys.executable, "-B", "-c", ENDLESS, tmp_path],
        cwd=ROOT,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000)),
        check=True,
        timeout=120,
    )
    assert set(ids(tmp_path)) == {"a"}


def test_the_docs_describe_every_key_and_their_example_reads():
    page = (ROOT / "docs" / "traces.md").read_text()
    keys = {*Record.__struct_fields__, *Choice.__struct_fields__}
    assert keys <= set(re.findall(r"`(\w+)`", "".join(re.findall(r"^\|[^|]*", page, re.MULTILINE))))
    example = re.search(r"```json\n(.*?)```", page, re.DOTALL)[1]
    assert msgspec.json.decode(example, type=Record).choices[0].token_ids
    assert json.loads(example).keys() <= {*keys, "crc"}
    assert is_sealed(example.replace("\n ", "").strip().encode())
