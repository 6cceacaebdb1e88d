"""Whatever a replay leaves out, or cannot reproduce, can be read from its folder."""

import asyncio
import json
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import msgspec
import pytest

from everytoken import traces
from everytoken.errors import UserError
from everytoken.store.replayed import PLAN_FILE, STOPPED, read_replayed
from tests.replay.engine import modelled_engine
from tests.replay.recordings import SECRET, post, replay, request, write
from tests.support.command import everytoken
from tests.support.fake_engine import FakeEngine, say_hi
from tests.support.proxy import proxy_in_a_thread

RELEASES = Path(__file__).parents[1] / "promises/releases"


def absence(replayed, entry):
    facts = {name: getattr(entry, name) for name in ("started_at", "tenant", "session")}
    return replayed.absence(entry.id, **facts).kind


def test_every_absent_request_has_its_cause(tmp_path, engine):
    now = time.time() - 1_800_000_000
    kept = {
        "sent": {},
        "skipped": {"body": {"input": "a", "previous_response_id": "r"}},
        "excused": {"outcome": "client_error"},
        "outside": {"tenant": "another"},
    }
    made = {k: request(k, **{"tenant": "hush", "at": now - 9, **more}) for k, more in kept.items()}
    replay(write(tmp_path, made.values()), engine, "--tenant", "hush", "--since", "1h")
    replayed = read_replayed(tmp_path / "out")
    assert (len(replayed.chosen), replayed.ending) == (3, "finished")
    assert all(absence(replayed, made[kind][0]) == kind for kind in list(kept)[1:])
    for at, kind in ((-4000, "outside"), (-60, "not_captured"), (60, "outside")):
        assert absence(replayed, request("x", at=now + at, tenant="hush")[0]) == kind
    assert "hush" not in (tmp_path / "out" / PLAN_FILE).read_text()


@pytest.mark.parametrize(
    ("status", "traced", "is_sent"),
    [(None, None, False), (None, 401, False), (None, 400, True), (403, 0, False), (400, 0, True)],
)
def test_what_was_refused_for_its_key_is_never_sent(tmp_path, engine, status, traced, is_sent):
    """Older captures have no status, though their traces do."""
    write(tmp_path, [request("a"), made := request("b", outcome="client_error", status=status)])
    if traced:
        trace = msgspec.structs.asdict(made[0]) | {"status": traced, "choices": []}
        (tmp_path / "traces.jsonl").write_text(json.dumps({"schema": 1, **trace}) + "\n")
    replay(tmp_path, engine)
    assert len(engine.calls) == 1 + is_sent


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_replay_that_is_cut_short_says_what_hung(tmp_path, number):
    async def hang_on_one(call):
        await (asyncio.Event().wait() if b"hangs" in call.body else say_hi(call))

    write(tmp_path, [request("hangs"), request("soon", at=0.01), request("tomorrow", at=86400)])
    out = tmp_path / "out"
    with FakeEngine(hang_on_one) as engine:
        command = [sys.executable, "-m", "everytoken", "replay", tmp_path, engine.url, "--out", out]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while not any(file.stat().st_size for file in out.glob("everytoken-*.jsonl")):
                assert process.poll() is None
                time.sleep(0.1)
            process.send_signal(number)
    replayed = read_replayed(out)
    ends = {t.replay_of: (t.outcome, STOPPED in t.labels) for t in traces.read(out)}
    assert (len(replayed.chosen), replayed.absence("tomorrow").kind) == (3, "not_reached")
    assert ends.pop("soon") == ("ok", False)
    if number == signal.SIGKILL:
        assert (replayed.ending, ends) == ("killed", {})
    else:
        assert (process.returncode, replayed.ending) == (130, "interrupted")
        assert ends == {"hangs": ("cancelled", True)}


def test_a_plan_may_be_cut_but_not_damaged(tmp_path, engine):
    replay(write(tmp_path, [request("a")]), engine)
    whole = (file := tmp_path / "out" / PLAN_FILE).read_text()
    file.write_text(whole[:-9].replace("\n", "\r\n"), "utf-8-sig")
    assert read_replayed(file.parent).ending == "killed"
    file.write_text(whole.replace("chosen", "frozen"))
    with pytest.raises(UserError, match="line 2"):
        read_replayed(file.parent)


def test_a_folder_with_a_summary_alone_opens(tmp_path):
    summaries = list(RELEASES.glob("0.2.0/**/replay.json"))
    assert summaries and read_replayed(tmp_path) is None
    for summary in summaries:
        replayed = read_replayed(summary.parent)
        assert (replayed.ending, replayed.plan) == ("finished", None)


def test_a_sample_keeps_whole_sessions_and_is_the_same_each_time(tmp_path, engine):
    made = [request(n, at=n / 1e4, session=str(n % 40)) for n in range(120)]
    _, replayed = replay(write(tmp_path, made), engine, "--sample", 0.25)
    turns = Counter(trace.session for trace in replayed)
    assert 5 <= len(turns) <= 15 and set(turns.values()) == {3}
    _, more = replay(tmp_path, engine, "--sample", 0.5, out="more")
    assert turns.keys() < {trace.session for trace in more}
    plan = read_replayed(tmp_path / "out")
    assert {absence(plan, e) for e, _ in made if e.session not in turns} == {"outside"}
    assert "% of the load of 1 engine went to 1 engine" in plan.plan.unlike[0]
    replay(tmp_path, engine, "--sample", 0.25, "--speed", 40 / len(turns), out="made-up")
    assert not read_replayed(tmp_path / "made-up").plan.unlike


def test_several_replicas_load_on_one_engine_is_said(tmp_path, engine):
    fleet = tmp_path / "fleet"
    for name in "ab":  # and each restarts halfway
        made = [request(f"{name}{n}", at=n / 100, instance=f"{name}{n // 5}") for n in range(10)]
        write(fleet / name, made)

    def unlike(*arguments):
        shutil.rmtree(out := tmp_path / "out", ignore_errors=True)
        assert everytoken("replay", *arguments, "--out", out).code == 0
        return " ".join(read_replayed(out).plan.unlike)

    with modelled_engine() as second:
        assert not unlike(fleet / "a", fleet / "b", engine.url, second.url)
    names = [{call.json["messages"][0]["content"][0] for call in e.calls} for e in (engine, second)]
    assert sorted(map(list, names)) == [["a"], ["b"]]
    assert "the load of 2 engines went to 1 engine" in unlike(fleet, engine.url)
    assert not unlike(fleet, engine.url, "--engines", 2)
    assert not unlike(fleet / "a", engine.url)


@pytest.mark.parametrize("mode", ["shape", "full"])
@pytest.mark.parametrize("source", ["header:x-team", "user"])
def test_tenants_and_priorities_are_sent_again(tmp_path, engine, mode, source):
    flags = ("--trace-dir", tmp_path, "--capture", mode, "--tenant", source)
    body = {"model": "m", "prompt": "Once"}
    with proxy_in_a_thread(engine.url, *flags, env=SECRET) as proxy:
        post(proxy.url, "/v1/completions", body | {"user": "a", "priority": -3}, x_team="a")
        post(proxy.url, "/v1/completions", body | {"user": "b"}, x_team="b", x_vllm_priority="7")
    replay(tmp_path, engine, "--concurrency", 1)
    sent = [
        (
            call.json["user"] if source == "user" else call.headers["x-team"],
            call.json.get("priority"),
            call.headers.get("x-vllm-priority"),
        )
        for call in engine.calls[2:]
    ]
    assert sent == [("a", -3, None), ("b", None, "7")]


def test_a_tenant_that_cannot_be_sent_is_said_and_a_header_sends_it(tmp_path, engine):
    write(tmp_path, [request("a", tenant="key-1", tenant_source="key", session="s")])
    summary, _ = replay(tmp_path, engine, out="bare")
    assert "{tenant}" in summary["notes"][-1] and not read_replayed(tmp_path / "bare").plan.unlike
    given = ("X-Team: {tenant}", "api-key:HUSH:1", "x-session-id:")
    with proxy_in_a_thread(engine.url) as proxy:
        replay(tmp_path, proxy, out="dropped")
        replay(tmp_path, proxy, *(f"--header={header}" for header in given))
    assert "{tenant}" in read_replayed(tmp_path / "dropped").plan.unlike[0]
    assert not read_replayed(tmp_path / "out").plan.unlike
    headers = engine.calls[-1].headers
    assert [headers.get(n) for n in ("x-team", "api-key", "x-session-id")] == [
        "key-1",
        "HUSH:1",
        None,
    ]
    assert not any(b"HUSH" in f.read_bytes() for f in tmp_path.glob("out/**/*") if f.is_file())
