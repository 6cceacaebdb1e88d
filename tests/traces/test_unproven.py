"""A bill is whole only where there is evidence for all of it."""

import json
import re
import shutil
import threading
import time
from contextlib import closing
from datetime import datetime, timezone
from pathlib import Path
from types import SimpleNamespace

import pytest

from everytoken.store import books, orders
from everytoken.store.folder import new_name
from everytoken.store.receipts import receipt_of
from everytoken.store.table import read_table
from everytoken.store.trace_files import TraceFiles
from tests.replay.recordings import request, write
from tests.support.command import everytoken
from tests.traces.test_as_operators_do import bill
from tests.traces.test_copies import forget, serve
from tests.traces.test_ledger import NOON, trace
from tests.traces.test_purge import put
from tests.traces.test_strays import RELEASES
from tests.traces.test_trace_writer import Writer, files, wait_for

HOUR = 3600


@pytest.fixture(autouse=True)
def _prompt_proxies(monkeypatch):
    monkeypatch.setattr(orders, "_LOOK_EVERY_S", 0.02)


def utc(unix_s):
    return f"{datetime.fromtimestamp(unix_s, timezone.utc):%Y-%m-%dT%H:%M:%SZ}"


def said(*arguments):
    return " ".join(everytoken("report", *arguments, "--json").json["warnings"])


def advised_since(run):
    (since,) = re.findall(r"give --since (\S+)", said(run))
    return since


def whole_hours(run):
    groups = everytoken("report", run, "--by", "hour", "--json").json["groups"]
    return [group["usage_is_whole"] for group in groups.values()]


def old_file(run, *before_noon_s, instance="a"):
    """As release 0.2.0 wrote it, with a request of ann's for each arrival."""
    row = json.loads(files(RELEASES / "0.2.0/traces")[0].read_text().splitlines()[0])
    own = {"tenant": "ann", "instance": instance}
    rows = (row | own | {"id": str(s), "started_at": NOON - s} for s in before_noon_s)
    text = "".join(json.dumps(each, separators=(",", ":")) + "\n" for each in rows)
    return put(run, text.encode(), new_name(".jsonl", at=NOON - before_noon_s[0]))


@pytest.fixture
def upgraded(tmp_path):
    """Requests of 0.2.0 at 9:10, 9:20, 10:30 and 11:30, and then twelve of ours."""
    old_file(tmp_path, 3 * HOUR - 600, 3 * HOUR - 1200)
    old_file(tmp_path, 1.5 * HOUR, 0.5 * HOUR)
    serve(tmp_path, range(12))
    return tmp_path


def test_an_old_releases_bill_is_whole_only_after_its_oldest_trace(upgraded):
    assert bill(upgraded) == bill(upgraded, "--since", utc(NOON - 9 * HOUR)) == (16, False)
    assert advised_since(upgraded) == "2026-03-01T09:10:01Z"
    assert bill(upgraded, "--since", advised_since(upgraded)) == (15, True)
    assert bill(upgraded, "--since", utc(NOON - 2 * HOUR)) == (14, True)  # skips the oldest file
    assert whole_hours(upgraded) == [False, True, True, True]


@pytest.mark.parametrize("more", [0, 88], ids=["a purge", "the cap"])
def test_that_outlives_the_old_files(upgraded, more):
    old = files(upgraded)[:2]
    serve(upgraded, range(12, 12 + more)) if more else forget(upgraded, "ann")
    assert not any(path.exists() for path in old)
    assert bill(upgraded) == (16 + more, False)
    assert advised_since(upgraded) == "2026-03-01T10:00:00Z"  # which cuts no total
    assert bill(upgraded, "--since", advised_since(upgraded)) == (14 + more, True)
    assert not read_table([upgraded]).ledger.mishaps


@pytest.mark.parametrize(("ran_until_s", "since"), [(8000, "09:00:01"), (60, "11:00:01")])
def test_an_old_proxy_that_ran_beside_the_first_may_have_lost_more(tmp_path, ran_until_s, since):
    old_file(tmp_path, 3 * HOUR, ran_until_s)
    old_file(tmp_path, HOUR, 30, instance="b")
    assert advised_since(tmp_path) == f"2026-03-01T{since}Z"


def test_an_old_file_that_was_kept_from_the_cap_vouches_for_no_later_one(upgraded):
    old_file(upgraded, 9 * HOUR).rename(upgraded / "keep.jsonl")
    assert advised_since(upgraded) == "2026-03-01T09:10:01Z"


def test_an_old_replay_had_no_cap_and_other_commands_have_no_doubt():
    assert bill(RELEASES / "0.2.0/full-replayed")[1]
    for release in ("0.1.0", "0.2.0"):
        assert bill(run := RELEASES / release / "traces") == (8, False)
        assert not read_table([run]).warnings and not read_table([run]).ledger.mishaps


def test_a_period_is_whole_once_its_open_requests_have_ended(tmp_path):
    late = trace(9, duration_s=time.time() - NOON)
    with closing(orders.Warden(tmp_path)) as warden, Writer(tmp_path) as writer:
        warden.opened(SimpleNamespace(id=late.id, facts=late), [])
        warden.start([writer.writer], on_loop=lambda call: call())
        writer.write(trace(-HOUR), trace(0))
        wait_for(lambda: orders.open_since(tmp_path) == late.started_at)
        for runs in ([tmp_path], files(tmp_path)):
            assert bill(*runs, "--until", utc(NOON + 10)) == (2, False)
        assert "still open" in said(tmp_path, "--until", utc(NOON + 10))
        assert bill(tmp_path, "--until", utc(NOON + 9)) == bill(tmp_path) == (2, True)
        assert whole_hours(tmp_path) == [True, False]
        assert "still open" in said(tmp_path, "--by", "hour")
        writer.write(late)
        warden.ended(late)
        wait_for(lambda: bill(tmp_path, "--until", utc(NOON + 10)) == (3, True))


def test_and_once_a_slow_disk_has_their_traces(tmp_path, monkeypatch):
    freed, append = threading.Event(), TraceFiles.append
    with closing(orders.Warden(tmp_path)) as warden, Writer(tmp_path) as writer:
        warden.start([writer.writer], on_loop=lambda call: call())
        writer.write(trace(0))
        monkeypatch.setattr(TraceFiles, "append", lambda *given: freed.wait(60) and append(*given))
        writer.writer.ended(trace(1))
        wait_for(lambda: bill(tmp_path, "--until", utc(NOON + 10)) == (1, False))
        freed.set()
        wait_for(lambda: bill(tmp_path, "--until", utc(NOON + 10)) == (2, True))


def joined(run, copy):
    put(copy, b"".join(path.read_bytes() for path in files(run)), "all.jsonl")


def rewritten(run, copy):
    rows = (json.loads(line) for path in files(run) for line in path.read_text().splitlines())
    put(copy, "".join(json.dumps(row) + "\n" for row in rows).encode(), "all.jsonl")


def starred(run, copy):
    shutil.copytree(run, copy, ignore=shutil.ignore_patterns(".*"))


@pytest.mark.parametrize("make", [joined, rewritten, starred])
def test_a_copy_without_receipts_is_whole_only_beside_its_original(tmp_path, make):
    serve(run := tmp_path / "run", range(12))
    make(run, copy := tmp_path / "copy")
    assert bill(copy) == (12, False) and f"no receipt vouches for {copy}" in said(copy)
    assert bill(run, copy) == (12, True)
    forget(copy)
    assert bill(copy, "--tenant", "bob") == (6, False)


def test_another_replicas_receipts_do_not_vouch_for_it(tmp_path):
    serve(tmp_path / "run", range(0, 12, 2))
    serve(tmp_path / "fleet/a", range(1, 12, 2))
    starred(tmp_path / "run", tmp_path / "fleet/b")
    assert bill(tmp_path / "fleet") == (12, False)


@pytest.mark.parametrize("later", [2, 0], ids=["a later request", "one that took long"])
def test_a_backup_that_has_the_stop_must_have_all_that_came_before(tmp_path, later):
    run, backup = tmp_path / "run", tmp_path / "backup"
    with closing(orders.Warden(run)) as warden, Writer(run) as writer:
        warden.start([], on_loop=lambda call: call())
        writer.write(trace(1))
        shutil.copytree(run, backup)
        writer.write(trace(later))
    for path in run.iterdir():  # as `cp -an` does
        if not (backup / path.name).exists():
            shutil.copy(path, backup)
    assert bill(backup) == (1, False)
    shutil.copy(run / books.STOPPED, backup)
    assert bill(backup) == (1, False) and "outdated" in said(backup)
    assert bill(run) == bill(run, backup) == (2, True)
    serve(run, range(3, 100))
    forget(run)
    assert bill(run) == (99, True)


def test_the_stop_misses_the_newest_file_even_without_its_receipt(tmp_path):
    with closing(orders.Warden(tmp_path)) as warden:
        warden.start([], on_loop=lambda call: call())
        serve(tmp_path, [0])
        serve(tmp_path, [1])
    receipt_of(files(tmp_path)[-1]).unlink()
    files(tmp_path)[-1].unlink()
    assert bill(tmp_path) == (1, False)
    assert bill(tmp_path, "--until", utc(NOON + 1)) == (1, True)


SIDECARS = {
    ".sha256": b"0" * 64 + b"  a.jsonl\n",
    ":Zone.Identifier": b"[ZoneTransfer]\r\nZoneId=3\r\n",
    ".done": b"",
}


def test_sidecars_change_no_bill_even_once_the_cap_has_their_files(tmp_path):
    serve(tmp_path, range(12))
    for path in files(tmp_path):
        for suffix, content in SIDECARS.items():
            put(tmp_path, content, path.name + suffix)
    put(tmp_path, bytes(range(64)), f"{files(tmp_path)[0].name}.sig")
    assert bill(tmp_path) == (12, True)
    next(tmp_path.glob("*.sig")).unlink()
    serve(tmp_path, range(12, 100))
    assert bill(tmp_path) == (100, True) and "unpack" not in said(tmp_path)


def serve_and_stop(run, numbers):
    with closing(orders.Warden(run)) as warden:
        warden.start([], on_loop=lambda call: call())
        serve(run, numbers)


def test_a_ledger_alone_is_no_whole_bill(tmp_path):
    serve_and_stop(run := tmp_path / "run", range(100))
    serve_and_stop(tmp_path / "fleet/a", range(100, 112))
    shutil.copytree(run / "ledger", (bare := tmp_path / "fleet/b") / "ledger")
    for given in (run / "ledger", bare, bare.parent):
        assert not bill(given)[1] and f"{books.STOPPED} was not read" in said(given)
    assert bill(run, bare) == bill(*run.glob("[!.]*")) == (100, True)
    serve_and_stop(bare, [200])
    assert not bill(bare)[1]


@pytest.mark.parametrize("count", [4, 100], ids=["all traced", "capped"])
@pytest.mark.parametrize("then", ["nothing", "a purge", "an idle proxy", "a busy proxy"])
def test_the_newest_file_cannot_go_with_all_that_tells_of_it(tmp_path, count, then):
    serve_and_stop(tmp_path, range(count))
    serve_and_stop(tmp_path, [count])
    assert bill(tmp_path) == (count + 1, True)
    for path in (newest := files(tmp_path)[-1], receipt_of(newest), tmp_path / books.STOPPED):
        path.unlink()
    if then == "a purge":
        forget(tmp_path)
    elif then != "nothing":
        serve_and_stop(tmp_path, [count + 1] * (then == "a busy proxy"))
    assert bill(tmp_path) == (count + (then == "a busy proxy"), False)
    assert books.STOPPED in said(tmp_path)
    assert not bill(*tmp_path.glob("[!.]*"))[1]


def test_a_bill_is_whole_again_after_a_proxy_has_missed_the_stops(tmp_path):
    serve_and_stop(tmp_path, range(4))
    (tmp_path / books.STOPPED).unlink()
    serve_and_stop(tmp_path, [])
    with Writer(tmp_path) as writer:
        writer.write(trace(9, started_at=time.time() + 2))
    assert bill(tmp_path) == (5, False)
    assert bill(tmp_path, "--since", advised_since(tmp_path)) == (1, True)


def test_files_that_were_moved_with_their_receipts_are_still_vouched_for(tmp_path):
    serve_and_stop(tmp_path, range(12))
    (old := tmp_path / "old").mkdir()
    for path in files(tmp_path):
        shutil.move(path, old)
        shutil.move(receipt_of(path), old)
    assert bill(tmp_path) == (12, True)
    (tmp_path / books.STOPPED).unlink()
    assert bill(tmp_path) == (12, False)


def test_a_shells_star_shows_what_its_folder_does(tmp_path):
    serve_and_stop(tmp_path, range(100))
    for path in (newest := files(tmp_path)[-1], receipt_of(newest)):
        path.unlink()
    assert bill(*tmp_path.glob("[!.]*")) == bill(tmp_path) and not bill(tmp_path)[1]


def test_captures_that_outlive_their_traces_leave_no_whole_bill(tmp_path):
    serve_and_stop(tmp_path / "a", range(4))
    serve_and_stop(run := write(tmp_path / "b", map(request, range(4))), range(4, 8))
    assert bill(tmp_path) == (8, True)
    for path in filter(Path.is_file, list(run.iterdir())):
        path.unlink()
    assert bill(tmp_path) == (4, False)
    serve_and_stop(run, [9])
    assert bill(run) == (1, False)


def test_a_kill_shows_though_the_proxys_file_is_deleted(tmp_path):
    with closing(orders.Warden(live := tmp_path / "live")) as warden:
        serve(live, range(4))
        warden.start([], on_loop=lambda call: call())
        ignore = shutil.ignore_patterns(".everytoken-proxy-*")
        shutil.copytree(live, killed := tmp_path / "killed", ignore=ignore)
        assert bill(live) == (4, True)
    assert bill(killed) == (4, False) and "not stopped cleanly" in said(killed)
    serve_and_stop(killed, [])
    with Writer(killed) as writer:
        writer.write(trace(9, started_at=time.time() + 2))
    assert bill(killed) == (5, False)
    assert bill(killed, "--since", advised_since(killed)) == (1, True)
