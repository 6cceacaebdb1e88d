"""A month of a fleet: the bill, its groups, the trend, the engines and the table as Parquet."""

import errno
import gzip
import os
import shutil
import time
from types import SimpleNamespace
from unittest import mock

import msgspec
import polars as pl
import pytest
from pytest import approx

from everytoken.store import books
from everytoken.store.folder import STEPS, new_name
from everytoken.store.orders import Warden
from everytoken.store.schema import decode_trace
from everytoken.store.steps import Frame, Stay, Step
from tests.gate.test_pages import page
from tests.support.command import everytoken
from tests.support.runs import trace, write
from tests.traces.test_trace_writer import Writer

MARCH = 1772323200.0  # 2026-03-01T00:00Z


@pytest.fixture(autouse=True)
def zone(monkeypatch):
    def set_to(name):
        monkeypatch.setenv("TZ", name)
        time.tzset()

    set_to("UTC")
    yield set_to
    monkeypatch.undo()
    time.tzset()


def at(number, hours, **more):
    return trace(number, started_at=MARCH + hours * 3600, **more)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Each of two replicas served three requests an hour for two days, under a small cap."""
    root = tmp_path_factory.mktemp("fleet")
    for replica in "xy":
        rows = [
            at(n, n / 3, tenant="aab"[n % 3], instance=replica)
            | {"id": f"{replica}{n}", "engine_s": (0.5, 0.5, 3.0)[n % 3]}
            for n in range(144)
        ]
        with Writer(root / "eu" / replica, max_bytes=16_000) as writer:
            writer.write(*(decode_trace(msgspec.json.encode(row)) for row in rows))
    return root


def test_a_bill_is_whole_and_the_other_figures_say_what_they_cover(fleet):
    report = everytoken("report", fleet, "--by", "tenant", "--json").json
    traced = report["total"]["requests"]
    assert 0 < traced < 40 and report["untraced"] == 288 - traced and report["usage_is_whole"]
    a, b = (report["groups"][name]["usage"] for name in "ab")
    assert (a["requests"], a["prompt_tokens"], a["output_tokens"]) == (192, 192 * 6000, 192 * 11)
    assert (a["engine_s"], b["engine_s"], b["untimed"]) == (96, 288, 0)
    out = everytoken("report", fleet, "--by", "tenant").out
    assert f"288 requests, of which {traced} are traced" in out
    assert f"covers only the {traced} traced request(s), from 2026-03-02" in out
    lines = [line.split() for line in out.splitlines()]
    assert ["b", "96", "576,000", "unknown", "1,056", "0", "288", "s", "75.0%"] in lines
    assert any(line[:1] == ["b"] and line[2:4] == ["of", "96"] for line in lines)


def test_a_period_of_which_no_trace_is_left_has_its_usage(fleet, tmp_path):
    first_day = "report", fleet, "--until", "2026-03-02", "--tenant", "b"
    report = everytoken(*first_day, "--json").json
    assert (report["usage"]["requests"], report["total"]["requests"]) == (48, 0)
    assert "no request completed" not in report["warnings"]
    assert "usage is all that is known" in everytoken(*first_day).out
    assert {"48", "Requests by hour"} <= set(page(tmp_path, *first_day).texts)


def test_usage_that_may_not_be_whole_is_not_called_so(fleet, tmp_path):
    assert "Every request counts" in everytoken("report", fleet).out
    cut_hour = "report", fleet, "--since", "2026-03-01T05:10"
    damaged = shutil.copytree(fleet, tmp_path / "copy")
    books.books_of(damaged / "eu/x")[0].write_text("{")
    for command in (cut_hour, ("report", damaged)):
        assert everytoken(*command, "--json").json["usage_is_whole"] is False
        assert "Every request counts" not in everytoken(*command).out


@pytest.mark.parametrize(
    ("keys", "first", "requests"),
    [
        (["hour"], "2026-03-01T00:00+00:00", [6] * 48),
        (["day"], "2026-03-01", [144, 144]),
        (["route"], "/v1/chat/completions", [288]),
        (["instance"], "x", [144, 144]),
        (["tenant", "day"], "a|2026-03-01", [96, 48, 96, 48]),
        (["tenant", "model"], "a|m", [192, 96]),
    ],
)
def test_groups_count_the_totals_too(fleet, keys, first, requests):
    options = [word for key in keys for word in ("--by", key)]
    groups = everytoken("report", fleet, *options, "--json").json["groups"]
    assert next(iter(groups)) == first and groups[first]["usage_is_whole"]
    assert [group["usage"]["requests"] for group in groups.values()] == requests
    assert [group["requests"] + group["untraced"] for group in groups.values()] == requests


@pytest.mark.parametrize(("key", "words"), [("session", "keep no session"), ("day", "set TZ=UTC")])
def test_groups_that_totals_cannot_give_say_so(fleet, zone, key, words):
    zone("NPT-5:45")
    assert words in everytoken("report", fleet, "--by", key).out
    report = everytoken("report", fleet, "--by", key, "--json").json
    assert report["usage_is_whole"]
    assert not any(group["usage_is_whole"] for group in report["groups"].values())


def capped(run, *rows):
    """The cap has deleted these, and left only requests of ten days later."""
    later = (at(100 + n, 240, tenant="later") for n in range(40))
    with Writer(run, max_bytes=16_000) as writer:
        writer.write(*(decode_trace(msgspec.json.encode(row)) for row in (*rows, *later)))
    return run


def bills(run, *options):
    groups = everytoken("report", run, *options, "--json").json["groups"]
    return {
        name: (group["usage"]["requests"], group["usage_is_whole"])
        for name, group in groups.items()
        if "later" not in name and "03-11" not in name
    }


def test_both_groups_of_a_total_that_is_cut_are_shown_and_only_they_are_doubted(tmp_path, zone):
    zone("IST-5:30")  # whose midnight is at 18:30 UTC
    hours = {"a": (18.25, 18.75), "b": (18.25,), "c": (66.75, 66.8)}
    rows = [(name, hour) for name in hours for hour in hours[name]]
    run = capped(tmp_path, *(at(n, hour, tenant=name) for n, (name, hour) in enumerate(rows)))
    days = {"2026-03-01": (3, False), "2026-03-02": (0, False), "2026-03-04": (2, True)}
    assert bills(run, "--by", "day") == days
    assert list(bills(run, "--by", "hour").values()) == list(days.values())
    assert bills(run, "--by", "tenant", "--by", "day") == {
        "a|2026-03-01": (2, False),
        "b|2026-03-01": (1, True),
        "a|2026-03-02": (0, False),
        "c|2026-03-04": (2, True),
    }
    lines = [line.split() for line in everytoken("report", run, "--by", "day").out.splitlines()]
    assert [line[-1] for line in lines if line and line[0] in days] == ["no", "no", "yes"]


def test_a_tenant_whose_total_began_before_the_period_is_shown(tmp_path, zone):
    zone("IST-5:30")
    run = capped(tmp_path, at(0, 18.25, tenant="a"), at(1, 18.75, tenant="a"))
    day = "--since", "2026-03-02", "--until", "2026-03-03"
    assert bills(run, "--by", "tenant", *day) == {"a": (0, False)}
    assert "the period cuts an hour of which 2" in everytoken("report", run, *day).out


def test_a_trend_reaches_the_end_of_its_last_total(tmp_path, zone):
    zone("IST-5:30")
    run = capped(tmp_path / "run", at(0, 1), at(1, 18.25), at(2, 18.75))
    assert "Requests by hour" in page(tmp_path, "report", run, "--until", "2026-03-05").texts


def five_days(run):
    with Writer(run) as writer:
        writer.write(*(decode_trace(msgspec.json.encode(at(n, 24 * n + 6))) for n in range(5)))
    return run


def doubted_days(run):
    return [
        int(day[-2:]) for day, (_, is_whole) in bills(run, "--by", "day").items() if not is_whole
    ]


def start_and_stop(run):
    (warden := Warden(run)).start([], on_loop=lambda function: function())
    warden.close()


@pytest.mark.parametrize(
    ("kills", "doubted"),
    [([36], [2]), ([48.1], [2, 3]), ([12, 84], [1, 4]), ([200], [])],
)
def test_a_kill_casts_doubt_only_on_the_days_that_may_lack_requests(tmp_path, kills, doubted):
    run = five_days(tmp_path)
    for number, hours in enumerate(kills):
        (left := run / f".everytoken-proxy-{number:016x}").touch()
        os.utime(left, (MARCH + hours * 3600,) * 2)
        with mock.patch("time.time", return_value=MARCH + (hours + 1) * 3600):
            start_and_stop(run)
    assert doubted_days(run) == doubted
    out = everytoken("report", run, "--by", "day").out
    assert "This may not be the period's exact usage" in " ".join(out.split())


def test_a_proxy_that_left_its_file_may_have_gone_on_elsewhere(tmp_path):
    (left := five_days(tmp_path) / f".everytoken-proxy-{0:016x}").touch()
    os.utime(left, (MARCH + 60 * 3600,) * 2)
    assert doubted_days(tmp_path) == [3, 4, 5]


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_copy_after_a_kill_knows_when_its_oldest_request_arrived(tmp_path, has_ended):
    """One that has ended may still wait for its steps."""
    run, record = five_days(tmp_path / "run"), decode_trace(msgspec.json.encode(at(9, 47.5)))
    warden = Warden(run)
    warden.opened(SimpleNamespace(id=record.id, facts=record), [])
    warden._keep_posted()
    if has_ended:
        warden.ended(msgspec.structs.replace(record, duration_s=time.time() - record.started_at))
        warden._keep_posted()
    copy = shutil.copytree(run, tmp_path / "copy", copy_function=shutil.copy)  # with new times
    warden.start([], on_loop=lambda function: function())
    warden.close()
    assert doubted_days(copy) == [2, 3, 4, 5]
    assert "other file" not in everytoken("purge", copy, "--tenant", "1").out
    start_and_stop(copy)
    assert doubted_days(copy) == [2, 3, 4, 5]


def test_the_hour_that_autumn_repeats_is_two_groups(tmp_path, zone):
    zone("CET-1CEST,M3.5.0,M10.5.0/3")
    rows = [trace(n, started_at=1792888200 + 3600 * n) for n in range(6)]
    run = write(tmp_path / "run.jsonl", rows)
    groups = everytoken("report", run, "--by", "hour", "--json").json["groups"]
    assert list(groups)[:2] == ["2026-10-25T02:00+02:00", "2026-10-25T02:00+01:00"]
    assert "Requests by hour" in page(tmp_path, "report", run).texts


def test_a_table_that_is_cut_still_adds_up(tmp_path):
    run = write(tmp_path / "run.jsonl", [trace(n, tenant=f"t{n}") for n in range(53)])
    assert "--by tenant gives each of the 53 tenants" in everytoken("report", run).out
    assert {"Usage by tenant", "(3 more)", "18,000"} <= set(page(tmp_path, "report", run).texts)


def test_tenants_names_stay_text_in_tables_and_legends(tmp_path):
    names = {"(all)": "'(all)'", "a\u202eb\x9b": r"a\u202eb\x9b", "<script>": "<script>"}
    rows = [at(n, 3 * n, tenant=name) for n, name in enumerate(names)]
    texts = page(tmp_path, "report", write(tmp_path / "run.jsonl", rows)).texts
    assert [texts.count(shown) for shown in names.values()] == [5] * 3  # two tables, three plots


def test_unknown_engine_time_is_not_shown_as_none(tmp_path):
    rows = [trace(0, tenant="a", engine_s=2.0, cached_tokens=16), trace(1, tenant="b")]
    out = everytoken("report", write(tmp_path / "run.jsonl", rows), "--by", "tenant").out
    assert ["b", "1", "6,000", "unknown", "11", "0", "-", "-", "1"] in map(
        str.split, out.splitlines()
    )
    assert [line.split()[3] for line in out.splitlines()[5:8:2]] == ["16", "16+"]


@pytest.mark.parametrize("proxies", ["x", "xy"])
def test_the_time_of_untimed_requests_is_nobody_elses(tmp_path, proxies):
    rows = [at(0, 0, tenant="a", engine_s=2.0, cached_tokens=0, steps_tag=1), at(1, 0, tenant="a")]
    write(tmp_path / "run.jsonl", rows)
    stays = [
        Stay(number=tag, tag=tag, sent=0, prompt_tokens=9, engine_s=seconds)
        for tag, seconds in enumerate([1.0, 2.0, 7.0])
    ]
    told = {"steps": [Step(start=0, end=10, pace_s=1, tokens=9)], "stays": stays, "next": 4}
    frames = [
        Frame(schema=1, run="r", rank=0, places=4, now=10, instance=name, offset_s=MARCH, **told)
        for name in proxies
    ]
    steps = tmp_path / "everytoken-20260301T000000.000000Z-00000000.steps"
    steps.write_bytes(msgspec.json.Encoder().encode_lines(frames))
    report = everytoken("report", tmp_path, "--json").json
    assert (report["untimed_s"], report["bypassed_s"]) == (7, 1)
    out = everytoken("report", tmp_path, "--by", "tenant").out
    row = ["a", "2", "12,000", "0+", "22", "0", "2.00", "s", "20.0%", "1"]
    assert row in map(str.split, out.splitlines()) and "They had 7.00 s" in out


def test_a_months_page_has_dates_and_a_line_for_each_leader(tmp_path):
    rows = [at(n, 24 * day, tenant="ab"[n % 2]) for n, day in enumerate((0, 1, 2, 29, 30))]
    found = page(tmp_path, "report", write(tmp_path / "run.jsonl", rows))
    assert {"Requests by day", "TTFT by day", "Mar 01", "Mar 31"} <= set(found.texts)
    assert "TTFT over the run" not in found.texts
    pairs = zip(found.attributes, found.attributes[1:], strict=False)
    lines = [after[1] for before, after in pairs if before == ("class", "line tier3")]
    assert lines[0].count("M") == 2  # the P99 is not drawn over the idle weeks


def steps_of(folder, *frames):
    path = folder / new_name(STEPS, at=MARCH + frames[0].steps[0].start)
    path.write_bytes(msgspec.json.Encoder().encode_lines(frames))
    return path


def frame(number, start, end, *, rank=0, lost=0, **load):
    step = Step(start=start, end=end, pace_s=0.1, tokens=1, **load)
    own = {"run": f"r{rank}", "rank": rank, "now": end, "next": number, "lost": lost}
    return Frame(schema=1, places=8, steps=[step], instance="x", offset_s=MARCH, **own)


def test_how_busy_and_full_each_engine_was(tmp_path):
    run = write(tmp_path / "x/t.jsonl", [at(0, 0), at(1, 1.5)]).parent
    first = steps_of(run, frame(1, 0, 900, running=2, cache=0.1))
    queued = frame(2, 6900, 7200, running=8, cache=0.9, waiting=3, limit="places")
    steps_of(run, frame(1, 6000, 6720, rank=1, running=1), queued)
    (tmp_path / "mirror").mkdir()
    (tmp_path / "mirror" / f"{first.name}.gz").write_bytes(gzip.compress(first.read_bytes()))

    zero, one = everytoken("report", tmp_path, "--json").json["engines"]
    assert (zero["observed_s"], zero["busy_s"], one["busy_s"]) == (7200, 1200, 720)
    assert (zero["batch_mean"], zero["cache_mean"]) == approx((3.5, 0.3))
    assert (zero["batch_max"], zero["cache_max"], zero["queued_s"]) == (8, 0.9, {"places": 300})
    row = "x x 0 7,200 s 16.7% 3.50 8 of 8 30.0% 90.0% 4.2% places"
    assert row.split() in map(str.split, everytoken("report", run).out.splitlines())

    # It was idle, and not absent, for most of the second hour.
    period = "--since", "2026-03-01T01:00", "--until", "2026-03-01T01:57"
    zero, _ = everytoken("report", run, *period, "--json").json["engines"]
    assert (zero["observed_s"], zero["busy_s"]) == (3420, 120)


def test_lost_and_damaged_steps_are_told(tmp_path):
    write(tmp_path / "t.jsonl", [at(0, 0)])
    path = steps_of(tmp_path, frame(1, 0, 1), frame(9, 5, 6, lost=7))
    path.write_bytes(b"{]\n" + path.read_bytes())
    report = everytoken("report", tmp_path, "--json").json
    assert report["engines"][0]["busy_s"] == 2
    assert "dropped 7" in str(report["warnings"]) and "line 1" in str(report["warnings"])


def export(*runs, out):
    return everytoken("export", *runs, "--format", "parquet", "--out", out)


def test_parquet_has_a_row_for_each_request_and_duckdb_reads_it(fleet, tmp_path):
    duckdb = pytest.importorskip("duckdb")
    report = everytoken("report", fleet, "--json").json
    ran = export(fleet / "eu/x", fleet / "eu/y", out=(out := tmp_path / "[a].parquet"))
    assert ran.code == 0 and f"{report['untraced']} trace(s)" in ran.err
    assert out.stat().st_mode & 0o777 == 0o600 and list(tmp_path.iterdir()) == [out]
    query = "count(DISTINCT id), count(*), sum(billed_output_tokens), epoch(max(time))"
    traced = report["total"]["requests"]
    [found] = duckdb.sql(f"SELECT {query} FROM '{out.rename(tmp_path / 'a.parquet')}'").fetchall()
    assert found == (traced, traced, 11 * traced, approx(MARCH + 143 * 1200, abs=1e-3))


def test_parquet_takes_a_selection_and_keeps_no_answer(tmp_path):
    rows = [trace(0, tenant="a", labels={"k": "v"}), trace(1, tenant="b"), trace(2, tenant="a")]
    run = write(tmp_path / "run.jsonl", rows)
    assert export(run, "--tenant", "a", out=tmp_path / "a").code == 0
    table = pl.read_parquet(tmp_path / "a")
    assert table.select("id", "labels").rows() == [("request-0", '{"k":"v"}'), ("request-2", None)]
    assert not {"choices", "token_ids"} & set(table.columns)
    export(run, "--tenant", "c", out=tmp_path / "c").refused("no requests of tenant 'c'")
    everytoken("export", run, "--format", "parquet").refused("--out")
    everytoken("purge", tmp_path, "--tenant", "a").refused(tmp_path / "a", "packed")
    assert not (tmp_path / "c").exists()


def test_an_export_that_fails_leaves_no_file(fleet, tmp_path, monkeypatch):
    export(fleet, out="/dev/full").refused("cannot write", "No space left")

    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fail)
    export(fleet, out=tmp_path / "a.parquet").refused("No space left")
    assert not list(tmp_path.iterdir())
