"""Usage outlives the cap, and whatever else is gone is told."""

import errno
import os
import shutil
import time
from collections import defaultdict
from contextlib import closing
from datetime import datetime, timezone
from pathlib import Path

import msgspec
import pytest

from everytoken import traces
from everytoken.selection import EVERYTHING, Selection
from everytoken.store import books
from everytoken.store.captures.index import index_of
from everytoken.store.discovery import find
from everytoken.store.folder import new_name
from everytoken.store.ledger import read_ledger
from everytoken.store.moving import move_into
from everytoken.store.orders import Warden
from everytoken.store.schema import Records, decode_trace
from everytoken.store.table import read_table
from everytoken.store.usage import Usage, billed_for
from tests.replay.engine import modelled_engine
from tests.replay.recordings import CHAT, SECRET, post, request, write
from tests.support.command import everytoken
from tests.support.fake_engine import FakeEngine
from tests.support.proxy import proxy_in_a_thread
from tests.traces.test_trace_writer import Writer, files, lines, record, wait_for

NOON = datetime(2026, 3, 1, 12, tzinfo=timezone.utc).timestamp()
COUNTED = {"prompt_tokens": 100, "cached_tokens": 16, "output_tokens": 3, "count_source": "ids"}


def trace(number, **more):
    return msgspec.structs.replace(
        record(number), **{"started_at": NOON + number, **COUNTED, **more}
    )


def usage_of(records):
    usage = defaultdict(Usage)
    for each in records:
        usage[each.tenant].merge(Usage(*billed_for(each)))
    return usage


def billed(run, chosen=EVERYTHING):
    totals = read_ledger(found := find([run], chosen), chosen).totals
    read = (r for p in found.traces for _, r in Records(p, decode_trace))
    usage = usage_of(each for each in read if chosen.holds(each.started_at, each.tenant))
    for total in totals:
        usage[total.tenant].merge(total.usage)
    return usage


def test_usage_equals_what_was_sent_with_a_cap_of_a_hundredth_across_restarts(tmp_path):
    sent = [
        trace(n * 12, tenant="abc"[n % 3], prompt_tokens=n, model=f"m{n % 2}") for n in range(1200)
    ]
    cap = sum(len(msgspec.json.encode(each)) for each in sent) // 100
    for start in range(0, len(sent), 300):
        with Writer(tmp_path, max_bytes=cap) as writer:
            writer.write(*sent[start : start + 300])
    assert len(lines(tmp_path)) <= len(sent) / 100
    assert billed(tmp_path) == usage_of(sent)
    for first in (300, 900):  # the second hour, and the last, of which some traces are left
        hour = Selection(sent[first].started_at, sent[first].started_at + 3600)
        assert billed(tmp_path, hour) == usage_of(sent[first : first + 300])
        assert not read_ledger(find([tmp_path]), hour).straddling
    with pytest.warns(traces.ReadWarning, match="were deleted to stay under --trace-max-bytes"):
        traces.read(tmp_path)


def test_periods_that_cut_an_hour_say_so_and_still_add_up(tmp_path):
    with Writer(tmp_path, max_bytes=10_000) as writer:
        writer.write(*map(trace, range(200)))
    halves = Selection(until_s=NOON + 100), Selection(since_s=NOON + 100)
    assert sum(billed(tmp_path, half)[None].requests for half in halves) == 200
    for half in halves:
        assert "on the hour" in read_ledger(find([tmp_path]), half).warnings("traces")[-1]


def test_a_mirror_that_keeps_deleted_files_counts_them_once(tmp_path):
    prod, mirror, sent = tmp_path / "prod", tmp_path / "mirror", list(map(trace, range(120)))
    for start in range(0, 120, 10):
        with Writer(prod, max_bytes=20_000) as writer:
            writer.write(*sent[start : start + 10])
        shutil.copytree(prod, mirror, dirs_exist_ok=True)
    assert billed(prod) == billed(mirror) == usage_of(sent)
    assert not read_ledger(find([mirror])).losses


def test_folders_that_are_moved_into_one_make_one_whole_bill(tmp_path):
    sent, both = list(map(trace, range(100))), tmp_path / "both"
    for start in (0, 50):
        with Writer(source := tmp_path / str(start), max_bytes=10_000) as writer:
            writer.write(*sent[start : start + 50])
        (source / books.STOPPED).write_text(f"{start}\n")
        move_into(both, source=source)
    assert billed(both) == usage_of(sent) and not read_ledger(find([both])).missing
    assert (both / books.STOPPED).read_text() == "0\n50\n"


def test_a_failure_between_totals_and_deletion_doubles_nothing(tmp_path, monkeypatch):
    def refuse(path, missing_ok=False):
        if path.suffix == ".jsonl":
            raise OSError(errno.EIO, "failed")

    sent = list(map(trace, range(90)))
    with monkeypatch.context() as patch, Writer(tmp_path, max_bytes=10_000) as writer:
        patch.setattr(Path, "unlink", refuse)
        writer.write(*sent[:30])
    assert billed(tmp_path) == usage_of(sent[:30])
    monkeypatch.setattr(books, "_FULL_ENTRIES", 1)
    with Writer(tmp_path, max_bytes=10_000) as writer:
        writer.write(*sent[30:])
    assert billed(tmp_path) == usage_of(sent)


def test_the_usage_of_dropped_traces_waits_for_the_disk(tmp_path, monkeypatch):
    def fill_up(*_):
        raise OSError(errno.ENOSPC, "full")

    with Writer(tmp_path) as writer, monkeypatch.context() as patch:
        patch.setattr("everytoken.store.folder.OpenFile.append", fill_up)
        patch.setattr(os, "fsync", fill_up)
        writer.write(trace(0), trace(1))
    assert billed(tmp_path) == usage_of([trace(0), trace(1)])
    assert {path.name for path in tmp_path.rglob(".*")} == {books.NEWEST, books.STOPPED}
    with pytest.warns(traces.ReadWarning, match=r"2 trace\(s\) .* were dropped"):
        assert not list(traces.read(tmp_path))


@pytest.mark.parametrize("is_killed", [False, True])
def test_the_next_start_notes_a_kill(tmp_path, is_killed):
    with Writer(tmp_path) as writer:
        writer.write(trace(0), trace(86_400))
    for start in range(3):
        (warden := Warden(tmp_path)).start([], on_loop=lambda function: function())
        [mark] = tmp_path.glob(".everytoken-proxy-*")
        warden.close()
        if is_killed and not start:  # which leaves this file, with no lock on it
            (tmp_path / books.STOPPED).write_text("")
            mark.touch()
            os.utime(mark, (NOON + 60, NOON + 60))
    report = everytoken("report", tmp_path, "--json").json
    assert ("1 proxy(s) did not stop cleanly" in str(report["warnings"])) == is_killed
    assert report["usage_is_whole"] != is_killed
    later = everytoken("report", tmp_path, "--since", "2026-03-02T00:00Z", "--json").json
    assert later["usage_is_whole"]


def test_a_damaged_book_is_named_and_the_rest_is_read(tmp_path):
    with Writer(tmp_path, max_bytes=10_000) as writer:
        writer.write(*map(trace, range(50)))
        books.books_of(tmp_path)[-1].write_text("{")
        writer.write(*map(trace, range(50, 100)))
    ledger = read_ledger(find([tmp_path]))
    assert ledger.totals and "usage may be too low" in ledger.warnings("traces")[-1]


def test_strangers_names_do_not_fill_the_ledger(tmp_path):
    refused = {"outcome": "client_error", "status": 401}
    with Writer(tmp_path, max_bytes=10_000) as writer:
        writer.write(*(trace(n, tenant=f"guess-{n}", **refused) for n in range(100)))
    assert [total.tenant for total in read_ledger(find([tmp_path])).totals] == [None]


def test_steps_share_the_cap_and_are_no_traces(tmp_path):
    with Writer(tmp_path, max_bytes=10_000) as writer:
        for number in range(100):
            writer.writer.put_steps(b'{"step":"%0100d"}\n' % number)
        writer.write(trace(0))
    found = find([tmp_path])
    kept = sum(path.read_bytes().count(b"\n") for path in found.steps)
    assert sum(path.stat().st_size for path in (*found.steps, *found.traces)) <= 10_000
    assert [each.count for each in read_ledger(found).losses if each.kind == "steps"] == [
        100 - kept
    ]


def test_readers_of_captures_are_told_what_the_cap_deleted(tmp_path):
    write(tmp_path, [request(n, at=n) for n in range(100)], max_bytes=4000)
    with closing(index_of(tmp_path)) as index:
        (warning,) = index.warnings
        assert warning.startswith(f"{100 - index.requests} captured request(s) from")
        assert "--capture-max-bytes" in warning


UNANSWERED = {"outcome": "cancelled", "output_tokens": 0}
UNANSWERED |= dict.fromkeys(("status", "prompt_tokens", "cached_tokens"))


@pytest.mark.parametrize(
    ("fields", "uncounted"),
    [
        ({}, 0),
        ({"cached_tokens": None}, 0),
        ({"outcome": "cancelled", "cached_tokens": None}, 1),
        ({"outcome": "timeout", "output_tokens": 0, "output_unknown": True}, 1),
        ({"count_source": "chunks"}, 1),
        ({"outcome": "rejected", "prompt_tokens": None, "output_tokens": 0}, 0),
        ({**UNANSWERED, "unsent": True}, 0),
        (UNANSWERED, 1),
    ],
)
def test_usage_that_is_not_known_is_marked(fields, uncounted):
    assert usage_of([trace(0, **fields)])[None].uncounted == uncounted


@pytest.mark.parametrize("hands_over", [True, False])
def test_a_request_over_two_engines_is_billed_once_if_the_engine_agrees(tmp_path, hands_over):
    handed = {"do_remote_prefill": True, "do_remote_decode": False, "remote_block_ids": [7] * 3000}

    async def answer(call):
        is_first = call.json["kv_transfer_params"]["do_remote_decode"]
        usage = {"prompt_tokens": 900, "completion_tokens": call.json["max_tokens"]}
        usage["prompt_tokens_details"] = {"cached_tokens": 32 if is_first else 899}
        choice = {"index": 0, "message": {"content": "x"}, "finish_reason": "length"}
        params = handed if is_first and hands_over else None
        await call.reply({"choices": [choice], "usage": usage, "kv_transfer_params": params})

    flags = ("--trace-dir", tmp_path, "--tenant", "user")
    with FakeEngine(answer) as engine, proxy_in_a_thread(engine.url, *flags, env=SECRET) as proxy:
        for tokens, params in ((1, {"do_remote_decode": True}), (20, handed)):
            body = {"model": "m", "user": "a", "max_tokens": tokens, "kv_transfer_params": params}
            post(proxy.url, CHAT, body, x_request_id="same")
        counted = [proxy.metric(f"tenant_{kind}_tokens_total") for kind in ("prompt", "output")]
    usage = billed(tmp_path)["a"]
    assert usage.cached_tokens == 32
    expected = (1, 900, 20) if hands_over else (2, 1800, 21)
    assert (usage.requests, usage.prompt_tokens, usage.output_tokens) == expected
    assert counted == list(expected[1:])


@pytest.mark.parametrize(
    ("flags", "keeps_ids"),
    [(["shape"], False), (["shape", "--trace-ids"], True), (["full"], True)],
)
def test_shapes_keep_no_ids_unless_asked_and_the_age_takes_them(
    tmp_path, monkeypatch, flags, keeps_ids
):
    def ids():
        return [choice["token_ids"] for line in lines(tmp_path) for choice in line["choices"]]

    flags = ("--trace-dir", tmp_path, "--capture", *flags, "--capture-max-age", "2s")
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() - 3600)
    with modelled_engine() as engine, proxy_in_a_thread(engine.url, *flags, env=SECRET) as proxy:
        post(proxy.url, CHAT, {"model": "m", "stream": True, "messages": [{"content": "Hi"}]})
        wait_for(lambda: ids() and list(tmp_path.glob("capture/*")))
        assert bool(ids()[0]) == keeps_ids
        monkeypatch.setattr(time, "time", lambda: now() + 3600)
        wait_for(lambda: ids() == [None] and not list(tmp_path.glob("capture/*")))
    assert [line["output_tokens"] for line in lines(tmp_path)] == [24]


def test_files_outside_a_period_are_not_read_and_a_long_request_is_found(tmp_path):
    days = [[trace(day * 86_400 + n) for n in range(3)] for day in range(5)]
    days[2].append(trace(86_400 + 80_000, duration_s=6403.0))
    for records in days:
        text = b"".join(msgspec.json.encode(each) + b"\n" for each in records)
        (tmp_path / new_name(".jsonl")).write_bytes(text)
    second = Selection(NOON + 86_400, NOON + 86_400 + 81_000)
    assert find([tmp_path], second).traces == files(tmp_path)[1:3]
    assert billed(tmp_path, second)[None].requests == 4


def test_of_a_files_lines_before_a_period_only_the_nearest_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr("everytoken.store.schema._EARLIER_LINES", 3)
    records = [trace(100 * n) for n in range(10)]
    records.insert(8, trace(1, duration_s=750.0))
    (tmp_path / new_name(".jsonl")).write_bytes(msgspec.json.Encoder().encode_lines(records))
    rows = read_table([tmp_path], Selection(since_s=NOON + 700), with_neighbours=True).rows
    assert rows["id"].to_list() == ["500", "600", "700", "1", "800", "900"]
