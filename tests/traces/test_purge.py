"""A purge erases, or fails and says what is left."""

import asyncio
import errno
import gzip
import json
import os
import subprocess
import sys
import tarfile
import threading
from contextlib import closing
from pathlib import Path

import httpx
import msgspec
import pytest

from everytoken import traces
from everytoken.store import orders
from everytoken.store.captures.index import index_of
from everytoken.store.discovery import find
from everytoken.store.folder import OpenFile, new_name
from everytoken.store.ledger import read_ledger
from tests.replay.engine import Model, modelled_engine
from tests.replay.recordings import CHAT, SECRET, converse, post, read, request, write
from tests.support.command import everytoken
from tests.support.fake_engine import FakeEngine
from tests.support.proxy import proxy_in_a_thread
from tests.traces.test_ledger import billed, trace
from tests.traces.test_trace_writer import wait_for

ALICE = "alice@example.com"
HI = {"model": "m", "stream": True, "messages": [{"role": "user", "content": "Hi. " * 20}]}


@pytest.fixture(autouse=True)
def _prompt_proxies(monkeypatch):
    monkeypatch.setattr(orders, "_LOOK_EVERY_S", 0.02)


def lines(*tenants, first=0):
    records = (trace(n, tenant=tenant) for n, tenant in enumerate(tenants, first))
    return b"".join(msgspec.json.encode(each) + b"\n" for each in records)


def put(folder, content, name=None):
    folder.mkdir(parents=True, exist_ok=True)
    (path := folder / (name or new_name(".jsonl"))).write_bytes(content)
    return path


def purge(*arguments, tenant=ALICE):
    return everytoken("purge", *arguments, "--tenant", tenant)


def holders(root, text=ALICE):
    files = (path for path in root.rglob("*") if path.is_file())
    opened = ((path, gzip.open if path.suffix == ".gz" else open) for path in files)
    found = []
    for path, opener in opened:
        with opener(path, "rb") as file:
            found += [path] * (text.encode() in file.read())
    return found


def test_every_file_below_is_erased_whatever_its_depth_and_name(tmp_path):
    both, run = lines(ALICE, "bob"), tmp_path / "runs"
    kept = [
        put(run, both),
        put(run / "a/b/c/d/e", both),
        put(run / ".trash", both, "old.jsonl.bak"),
        put(tmp_path / "other-disk", both),
        put(run, b"\xef\xbb\xbf" + lines("bob", first=1) + lines(ALICE), "saved.txt"),
    ]
    (run / "linked").symlink_to(tmp_path / "other-disk")
    (run / "a/loop").symlink_to(run)
    zipped = put(run, gzip.compress(both), "january.jsonl.gz")
    leftover = put(run, both[:-30], f".{kept[0].name}.4242")
    only_hers = put(run, lines(ALICE))
    write(run / "a/b/c/d/e", [request("x", tenant=ALICE), request("y", tenant="bob")])
    assert everytoken("export", run, "--format", "episodes", "--out", run / "out.jsonl").code == 0
    done = purge(run)
    assert done.code == 0 and done.out.startswith("Erased 1 captured requests and 8 traces.")
    assert not holders(tmp_path) and not leftover.exists() and not only_hers.exists()
    for content in (*map(Path.read_bytes, kept), gzip.decompress(zipped.read_bytes())):
        assert content.removeprefix(b"\xef\xbb\xbf") == lines("bob", first=1)
    assert json.loads((run / "out.jsonl").read_text())["tenant"] == "bob"
    assert [entry.tenant for entry, _ in read(run)] == ["bob"]


@pytest.mark.parametrize("name", [None, "saved.txt"])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_a_file_in_utf_16_keeps_the_others_lines_in_utf_8(tmp_path, encoding, name):
    text = "\ufeff" + lines(ALICE, "鲍勃", ALICE).decode().replace("\n", "\r\n")
    file = put(tmp_path, text.encode(encoding), name)
    done = purge(tmp_path)
    assert done.code == 0 and "2 traces" in done.out
    assert file.read_bytes() == lines("鲍勃", first=1)


def tar_of(content, path):
    with tarfile.open(path, "w:gz") as archive:
        archive.add(put(path.parent.parent, content), "a.jsonl")


@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (tar_of, "packed"),
        (lambda c, path: path.write_bytes(lines("bob").decode().encode("utf-16") + c), "UTF-8"),
        (lambda c, path: path.write_text(f"[{c.decode()}]", "utf-16"), "names"),
        (lambda _, path: path.write_text(json.dumps({"groups": {ALICE: 1}})), "names"),
        (lambda c, path: path.write_text(json.dumps(json.loads(c), indent=2)), "names"),
        (lambda c, path: path.write_bytes(gzip.compress(c)[:-8] + bytes(8)), "CRC"),
    ],
)
def test_what_cannot_be_erased_fails_the_purge_and_the_rest_goes(tmp_path, save, cause):
    run = tmp_path / "run"
    put(run, lines(ALICE, "bob"))
    save(lines(ALICE), odd := run / "odd.json")
    before = odd.read_bytes()
    purge(run).refused("NOT wholly erased", odd, cause)
    assert odd.read_bytes() == before
    odd.unlink()
    assert not holders(run) and purge(run).code == 0


def test_damaged_lines_go_if_they_may_be_theirs_and_others_stay(tmp_path):
    hers, his, his_next = lines(ALICE), lines("bob", first=1), lines("bob", first=2)
    answer = hers[hers.index(b'"choices"') :]
    file = put(tmp_path, bytes(40) + answer + his + hers[:-20] + his_next + his[:-20])
    assert purge(tmp_path).code == 0
    assert file.read_bytes() == his + his_next + his[:-20]


@pytest.mark.parametrize("at", [0, 4, 7, 8, 20])
def test_a_damaged_frame_hides_none_of_theirs_and_costs_no_other(tmp_path, at):
    requests = [request(n, at=n, tenant=t) for n, t in enumerate(["eve", ALICE, "bob", ALICE])]
    (file,) = write(tmp_path, requests).glob("capture/*")
    data = bytearray(file.read_bytes())
    data[len(b"everytoken capture 1\n") + at] ^= 0x55
    file.write_bytes(data)
    assert purge(tmp_path).out.startswith("Erased 2 captured")
    assert requests[2] in read(tmp_path)
    assert ALICE not in [entry.tenant for entry, _ in read(tmp_path)]
    assert file.read_bytes().count(b"\x28\xb5\x2f\xfd") == 2 * len(read(tmp_path))


def test_a_full_disk_says_what_is_left_and_leaves_no_draft(tmp_path, monkeypatch):
    def fill_up(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    file = put(tmp_path, both := lines(ALICE, "bob"))
    write(tmp_path, [request("x", tenant=ALICE), request("y", tenant="bob")])
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", fill_up)
        purge(tmp_path).refused("1 captured", file, "1 of the tenant's traces", "No space left")
    assert holders(tmp_path) == [file] and file.read_bytes() == both
    assert purge(tmp_path).code == 0 and not holders(tmp_path)


def test_a_writer_that_takes_no_orders_fails_the_purge_and_loses_nothing(tmp_path):
    with closing(OpenFile(tmp_path / new_name(".jsonl"))) as file:
        file.append(lines(ALICE, "bob"))
        purge(tmp_path).refused("an older proxy is writing")
        assert file.is_untouched


def test_a_proxy_that_does_not_answer_fails_the_purge(tmp_path, monkeypatch):
    monkeypatch.setattr(orders, "_OBEY_S", 0.1)
    with closing(orders._Post(tmp_path)):
        purge(tmp_path).refused("did not answer")


def test_usage_is_kept_only_if_asked_for_and_readers_say_so(tmp_path):
    put(tmp_path, lines(ALICE, "bob", ALICE))
    before = billed(tmp_path)
    assert "but its name and hourly usage" in purge(tmp_path, "--keep-usage").out
    assert purge(tmp_path, "--keep-usage").code == 0
    assert billed(tmp_path) == before
    assert [path.parent.name for path in holders(tmp_path)] == ["ledger"]
    assert "the totals of 2 more" in purge(tmp_path).out
    assert billed(tmp_path) == {"bob": before["bob"]} and not holders(tmp_path)
    (told,) = read_ledger(find([tmp_path])).warnings("traces")
    assert told.startswith("2 trace(s)") and "were erased" in told


def test_a_running_proxy_forgets_the_tenant_and_its_open_request(tmp_path):
    model, arrived, freed = Model(), threading.Event(), threading.Event()

    async def hold(call):
        while "held" in call.json and not freed.is_set():
            arrived.set()
            await asyncio.sleep(0.01)
        await model(call)

    flags = ("--trace-dir", tmp_path, "--capture", "full", "--tenant", "user")
    with FakeEngine(hold) as engine, proxy_in_a_thread(engine.url, *flags, env=SECRET) as proxy:
        body = HI | {"user": ALICE, "held": True}
        (held := threading.Thread(target=post, args=(proxy.url, CHAT, body))).start()
        assert arrived.wait(60)
        for user in (ALICE, "bob"):
            converse(proxy.url, ["One?", "Two?"], fields={"user": user})
        sent = post(proxy.url, CHAT, HI | {"user": ALICE}).headers["x-request-id"]
        done = purge(tmp_path)
        freed.set()
        held.join()
        assert done.code == 0 and "1 running proxy" in done.out
        converse(proxy.url, ["Three?"], fields={"user": "bob"})
        with httpx.Client(base_url=proxy.admin_url, trust_env=False) as client:
            wait_for(lambda: client.get("/api/requests").json()["matching"] == 3)
            for page in ("/api/requests", f"/api/timeline?request={sent}", "/metrics"):
                assert ALICE not in client.get(page).text
            assert "bob" in client.get("/metrics").text
    assert not holders(tmp_path) and not list(tmp_path.glob(".everytoken-proxy-*"))
    assert [each.tenant for each in traces.read(tmp_path)] == ["bob"] * 3
    with closing(index_of(tmp_path)) as index:
        assert [(s.entry.tenant, bool(index.content(s))) for s in index.by_arrival()] == [
            ("bob", True)
        ] * 3


def test_a_tenant_is_found_by_its_key_or_the_purge_fails(tmp_path, monkeypatch):
    flags = ("--trace-dir", tmp_path, "--tenant", "key")
    with modelled_engine() as engine, proxy_in_a_thread(engine.url, *flags, env=SECRET) as proxy:
        for key in ("sk-hers", "sk-his"):
            post(proxy.url, CHAT, HI, authorization=f"Bearer {key}")
    monkeypatch.setenv("EVERYTOKEN_SECRET", "another")
    (failed := purge(tmp_path, tenant="sk-hers")).refused("EVERYTOKEN_SECRET")
    assert "sk-hers" not in failed.err
    monkeypatch.setenv("EVERYTOKEN_SECRET", SECRET["EVERYTOKEN_SECRET"])
    assert "and 1 traces" in purge(tmp_path, tenant="sk-hers").out
    assert purge(tmp_path, tenant="sk-hers").code == 0
    assert len(list(traces.read(tmp_path))) == 1


def test_a_name_too_long_to_store_is_found(tmp_path):
    flags = ("--trace-dir", tmp_path, "--tenant", "user")
    with modelled_engine() as engine, proxy_in_a_thread(engine.url, *flags, env=SECRET) as proxy:
        post(proxy.url, CHAT, HI | {"user": "long " * 60})
    assert "and 1 traces" in purge(tmp_path, tenant="long " * 60).out


def test_the_sessions_that_an_older_release_took_for_tenants_are_found(tmp_path):
    account = "0b9f3c1e-7a52-4d08-9c66-5e1f2a3b4c5d"

    def stored(account):
        packed = f'{{"device_id":"{"d" * 64}","account_uuid":"{account}","session_id":"s"}}'
        return f"{packed[:111]}~0123456789abcdef", f"user_d1_account_{account}_session_s"

    put(tmp_path, lines(*stored(account), *stored(account[::-1])))
    assert "and 2 traces" in purge(tmp_path, tenant=account).out
    assert tuple(each.tenant for each in traces.read(tmp_path)) == stored(account[::-1])


@pytest.mark.slow
def test_serving_rotation_purges_and_kills_interleave():
    command = [sys.executable, "-m", "tests.traces.interleaving", *map(str, range(5))]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout).keys() == {"purges", "killed purges", "killed proxies", "totals"}
