"""A bill is called whole only if it is: whatever was taken out by hand, and whoever was purged."""

import errno
import gzip
import os
import re
import shutil
import time
from contextlib import closing
from datetime import datetime

import msgspec
import pytest

from everytoken.capture.store import Store
from everytoken.meter.record import Record
from everytoken.store import books
from everytoken.store.captures.index import index_of
from everytoken.store.discovery import find
from everytoken.store.folder import is_held
from everytoken.store.ledger import read_ledger
from everytoken.store.orders import Warden
from everytoken.store.receipts import receipt_of
from tests.replay.recordings import request
from tests.support.command import everytoken
from tests.support.runs import traffic
from tests.traces.test_as_operators_do import bill
from tests.traces.test_ledger import NOON, trace
from tests.traces.test_purge import ALICE, purge
from tests.traces.test_trace_writer import Writer, files, wait_for

CAP = 100_000


def serve(run, numbers):
    with Writer(run, max_bytes=CAP) as writer:
        writer.write(*(trace(n * 60, tenant=(ALICE, "bob")[n % 2]) for n in numbers))


@pytest.fixture
def run(tmp_path, monkeypatch):
    """200 requests, a minute apart from noon. The first are in several books."""
    monkeypatch.setattr(books, "_FULL_ENTRIES", 1)
    monkeypatch.setattr("everytoken.store.folder._DELETED_AT_ONCE_BYTES", 1)
    serve(tmp_path / "run", range(200))
    assert len(books.books_of(tmp_path / "run")) > 2
    return tmp_path / "run"


def keep_lines(path, part):
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[part]))


HARMS = {
    "emptied": lambda run: os.truncate(files(run)[0], 0),
    "the newest emptied": lambda run: os.truncate(files(run)[-1], 0),
    "without its last line": lambda run: keep_lines(files(run)[1], slice(-1)),
    "without its first line": lambda run: keep_lines(files(run)[1], slice(1, None)),
    "deleted": lambda run: files(run)[2].unlink(),
    "no ledger": lambda run: shutil.rmtree(run / "ledger"),
    "no first book": lambda run: books.books_of(run)[0].unlink(),
    "no last book": lambda run: books.books_of(run)[-1].unlink(),
}


@pytest.mark.parametrize("harm", HARMS.values(), ids=HARMS)
@pytest.mark.slow
def test_what_was_taken_out_is_told_even_after_a_purge_and_the_cap(run, harm):
    harm(run)
    requests, is_whole = bill(run)
    assert requests < 200 and not is_whole
    assert "missing" in everytoken("explain", run, "--json").out
    assert purge(run, "--keep-usage").code == 0
    assert bill(run) == (requests, False)
    serve(run, range(200, 400))
    assert bill(run) == (requests + 200, False)


def test_a_file_that_is_emptied_while_it_is_written_is_told(tmp_path):
    with Writer(tmp_path) as writer:
        writer.write(trace(0), trace(1))
        os.truncate(files(tmp_path)[0], 0)
        writer.write(trace(2))
        assert bill(tmp_path) == (1, False)


@pytest.mark.parametrize("goes_on", [0, 60])
def test_a_ledger_that_is_deleted_under_a_running_proxy_is_missed(tmp_path, goes_on):
    with Writer(tmp_path, max_bytes=10_000) as writer:
        writer.write(*map(trace, range(60)))
        assert bill(tmp_path) == (60, True)
        shutil.rmtree(tmp_path / "ledger")
        writer.write(*map(trace, range(60, 60 + goes_on)))
    requests, is_whole = bill(tmp_path)
    assert goes_on < requests < 60 + goes_on and not is_whole


@pytest.mark.parametrize("recovers", [False, True])
def test_usage_that_waits_for_a_full_disk_is_missed_until_it_is_entered(
    tmp_path, monkeypatch, recovers
):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("everytoken.store.orders._LOOK_EVERY_S", 0.05)
    with monkeypatch.context() as disk, closing(Warden(tmp_path)) as warden:
        with Writer(tmp_path) as writer:
            warden.start([writer.writer], on_loop=lambda function: function())
            writer.write(trace(0))
            disk.setattr("everytoken.store.trace_files.TraceFiles.append", full)
            disk.setattr(books, "write_book", full)
            writer.write(trace(1))
            wait_for(lambda: bill(tmp_path) == (1, False))
            if recovers:
                disk.undo()
        warden.close()
        wait_for(lambda: not any(map(is_held, tmp_path.glob(".everytoken-proxy-*"))))
    for _ in range(2):  # a start puts it in the ledger
        assert bill(tmp_path) == (1 + recovers, recovers)
        assert ("a full disk" in everytoken("report", tmp_path, "--json").out) != recovers
        with closing(Warden(tmp_path)) as warden:
            warden.start([], on_loop=lambda function: function())
        wait_for(lambda: not list(tmp_path.glob(".everytoken-proxy-*")))


def test_damage_is_counted_in_traces_and_a_purge_does_not_widen_its_period(tmp_path):
    with Writer(tmp_path) as writer:
        writer.write(*(trace(n, tenant="bob") for n in range(9)), trace(9, tenant=ALICE))
    text = (file := files(tmp_path)[0]).read_bytes()
    line = len(text) // 10
    file.write_bytes(text[: line + 30] + bytes(2 * line) + text[3 * line + 30 :])
    assert "as are 2 more" in everytoken("report", tmp_path, "--json").out
    assert purge(tmp_path).code == 0
    losses = [each for each in read_ledger(find([tmp_path])).losses if each.cause == "damaged"]
    assert [each.last_at for each in losses] == [NOON + 9]
    assert not bill(tmp_path)[1]


def lose_lines(run, count):
    keep_lines(files(run)[0], slice(count, None))


def damage_lines(run, count):
    text = (file := files(run)[0]).read_bytes()
    file.write_bytes(text.replace(b'"id":', b"\0" * 5, count))


def damage_lines_without_a_receipt(run, count):
    damage_lines(run, count)
    receipt_of(files(run)[0]).unlink()


def drop_traces(run, count):
    entries = books.Entries()
    for number in range(count):
        entries.totals.add(trace(number), cause="dropped")
    books.enter(run, entries)


@pytest.mark.parametrize(
    "lose", [lose_lines, damage_lines, damage_lines_without_a_receipt, drop_traces]
)
@pytest.mark.parametrize("count", [1, 8])
def test_a_candidate_whose_lost_traces_could_be_its_failures_does_not_pass(tmp_path, lose, count):
    for name in ("before", "after"):
        with Writer(tmp_path / name) as writer:
            writer.write(*(msgspec.convert(row, Record) for row in traffic(120)))
    lose(tmp_path / "after", count)
    result = everytoken("compare", tmp_path / "before", tmp_path / "after", "--json").json
    assert result["verdict"] == ("pass" if count == 1 else "unknown")
    assert ("8 of the candidate's traces" in str(result["reasons"])) == (count == 8)
    assert all(each["why"].startswith("may be among") for each in result["coverage"]["not_sent"])


def test_a_candidate_whose_proxy_was_killed_does_not_pass(tmp_path):
    for name in ("before", "after"):
        with Writer(tmp_path / name) as writer:
            writer.write(*(msgspec.convert(row, Record) for row in traffic(120)))
    (tmp_path / "after" / f".everytoken-proxy-{0:016x}").touch()
    result = everytoken("compare", tmp_path / "before", tmp_path / "after", "--json").json
    assert result["verdict"] == "unknown"
    assert result["reasons"][0].startswith("an unknown number of the candidate's traces")


def replace_by_backup(run):
    shutil.rmtree(run)
    run.with_name("backup").rename(run)


REMOVALS = {
    "deleted": shutil.rmtree,
    "moved": lambda run: run.rename(run.with_name("moved")),
    "emptied": lambda run: os.system(f"find {run} -mindepth 1 -delete"),
    "emptied but for hidden files": lambda run: os.system(f"rm -r {run}/*"),
    "replaced": replace_by_backup,
    "captures deleted": lambda run: shutil.rmtree(run / "capture"),
    "captures cut": lambda run: os.truncate(next(run.glob("capture/*")), 0),
    "left alone": lambda run: None,
}


@pytest.mark.parametrize("how", REMOVALS)
def test_a_folder_that_goes_under_a_running_proxy_is_missed(tmp_path, how):
    def said(*runs):
        with closing(index_of(runs)) as index:
            return bill(*runs), "went missing" in str(index.warnings)

    def send(number):
        writer.write(trace(number))
        warden.ended(trace(number, started_at=time.time()))
        with store.batch():
            store.append(*request(number))

    run = tmp_path / "run"
    store = Store(run / "capture", max_bytes=CAP, max_age_s=None)
    with closing(Warden(run)) as warden, closing(store), Writer(run) as writer:
        warden.start([], on_loop=lambda function: function())
        send(0)
        if how == "replaced":
            shutil.copytree(run, tmp_path / "backup")
        send(1)
        REMOVALS[how](run)
        send(2)
    requests = 3 if how.startswith(("captures", "left")) else 1 + (how == "replaced")
    assert said(run) == ((requests, requests == 3), how != "left alone")
    assert ("missing" in everytoken("explain", run, "--json").out) == (how != "left alone")
    if how == "moved":
        assert said(tmp_path) == ((3, True), False)
    serve(run, [later := int(time.time() - NOON) // 60 + 60])
    since = datetime.fromtimestamp(NOON + later * 60 - 60).isoformat()
    assert bill(run, "--since", since) == (1, True)


def test_a_copy_of_the_traces_alone_misses_its_ledger(run, tmp_path):
    shutil.copytree(run, tmp_path / "copy", ignore=shutil.ignore_patterns(".*", "ledger"))
    assert not bill(tmp_path / "copy")[1]
    assert bill(tmp_path / "copy", run) == (200, True)


def test_a_loss_weakens_only_its_own_period(run):
    files(run)[0].unlink()
    assert bill(run, "--since", "2026-03-01T15:00Z") == (20, True)


def test_files_that_were_moved_zipped_or_renamed_are_not_missed(run, tmp_path):
    moved, zipped, renamed, *_ = files(run)
    (archive := tmp_path / "archive").mkdir()
    shutil.move(moved, archive)
    zipped.with_suffix(".jsonl.gz").write_bytes(gzip.compress(zipped.read_bytes()))
    zipped.unlink()
    assert not bill(run)[1]
    assert purge(tmp_path, "--keep-usage").code == 0
    renamed.rename(run / "keep.jsonl")
    assert bill(tmp_path) == (200, True)


def test_a_purge_leaves_the_other_tenants_bills_whole(run):
    assert purge(run).code == 0
    assert bill(run) == (100, False)
    assert "Each tenant's usage is whole" in everytoken("report", run, "--by", "tenant").out
    serve(run, [200])
    assert bill(run, "--tenant", "bob") == (100, True)
    assert bill(run, "--tenant", ALICE) == (1, False)
    groups = everytoken("report", run, "--by", "tenant", "--json").json["groups"]
    assert {name: group["usage_is_whole"] for name, group in groups.items()} == {
        ALICE: False,
        "bob": True,
    }


def test_a_purge_keeps_just_enough_of_a_hash_to_clear_a_tenant_whose_hash_is_alike(tmp_path):
    def starts_alike(name):
        return [books.lot_of(name, n) == books.lot_of(ALICE, n) for n in (10, 11)] == [True, False]

    twin = next(filter(starts_alike, (f"team-{n}" for n in range(100_000))))
    with Writer(tmp_path, max_bytes=10_000) as writer:
        writer.write(trace(0, tenant=twin), *(trace(n, tenant=ALICE) for n in range(1, 50)))
    assert purge(tmp_path).code == 0
    assert bill(tmp_path, "--tenant", twin) == (1, True)
    (loss,) = read_ledger(find([tmp_path])).untotalled
    assert loss.may_be_of(ALICE) and list(map(len, loss.lots)) == [11]


@pytest.mark.parametrize(
    ("how", "lacking"), [("kept", 0), ("one file", 2), ("all", 4), ("for their age", 0)]
)
def test_captures_that_go_while_no_proxy_runs_are_missed(tmp_path, how, lacking):
    def said():
        told = everytoken("export", tmp_path, "--format", "mooncake").err
        told += everytoken("explain", tmp_path, "--json").out
        return re.findall(r"captures of (\d+) traced", told), told.count("for their age")

    store = Store(tmp_path / "capture", max_bytes=CAP, max_age_s=1e-9)
    at, fields = time.time(), {"capture": "full", "status": 200}
    with Writer(tmp_path) as writer:
        for number in range(4):
            entry, content = request(number)
            entry.started_at = at - number
            store.append(entry, content)
            writer.write(trace(number, started_at=at - number, duration_s=0.01, **fields))
            if number % 2:
                store.close()
        # None of these is ever captured.
        never = [{"status": 401}, {"endpoint": "/v1/embeddings"}, {"capture": None}]
        writer.write(*(trace(9 + n, **fields | each) for n, each in enumerate(never)))
        writer.write(trace(20, started_at=at - 9, duration_s=0.01, **fields, replay_of="1"))
        if how == "all":
            shutil.rmtree(tmp_path / "capture")
            assert said() == ([], 0)  # a running proxy may be about to write them
    if how == "one file":
        next(tmp_path.glob("capture/*")).unlink()
    elif how == "for their age":
        store.expire()
    assert said() == ([str(lacking)] * 2 * bool(lacking), 2 * (how == "for their age"))
