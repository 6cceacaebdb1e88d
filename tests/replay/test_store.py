import errno
import itertools
import json
import os
import random
import stat
import time
from contextlib import closing

import pytest

from everytoken.capture.credentials import without_credentials
from everytoken.capture.store import Store
from everytoken.errors import UserError
from everytoken.store.captures.index import index_of
from everytoken.store.discovery import find
from everytoken.store.folder import NoRoomError
from everytoken.store.ledger import read_ledger
from tests.replay.recordings import read, request, stored_bytes, write


def conversation(seed, *, words=60, turns=50, mode="full", stamped=False, **more):
    """Random words, which compress worse than prose. Each is one token."""
    chance, messages, ids = random.Random(seed), [], []

    def say(role):
        said = [chance.randrange(150_000) for _ in range(words)]
        text = " ".join(f"{token * 2654435761 % 16**4:x}" for token in said)
        messages.append({"role": role, "content": text})
        ids.extend(said)
        return said

    for turn in range(turns):
        say("user")
        stamp = [{"role": "system", "content": f"It is {turn**3}."}] * stamped
        body = {"max_tokens": 9000 - turn, "messages": [*stamp, *messages], "tools": []}
        prompt = [turn] * stamped + ids
        yield request(
            f"{seed}-{turn}", prompt, say("assistant"), body=body, mode=mode, at=turn, **more
        )


def last_body_bytes(turns):
    return len(turns[-1][1].body)


@pytest.mark.parametrize("words", [10, 60, pytest.param(1500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("stamped", [False, True])
def test_fifty_turns_take_under_three_times_the_last_request(tmp_path, words, stamped):
    turns = list(conversation(1, words=words, stamped=stamped))
    write(tmp_path, turns)
    assert stored_bytes(tmp_path) < 3 * last_body_bytes(turns)
    assert read(tmp_path) == turns


@pytest.mark.parametrize(("mode", "times"), [("full", 3), ("shape", 0.5)])
def test_interleaved_conversations_need_no_session(tmp_path, mode, times):
    talks = [conversation(seed, mode=mode) for seed in range(8)]
    write(tmp_path, [turn for turns in zip(*talks, strict=True) for turn in turns])
    assert stored_bytes(tmp_path) < times * 8 * last_body_bytes(list(conversation(0)))


def test_a_history_that_left_memory_is_read_back(tmp_path, monkeypatch):
    monkeypatch.setattr("everytoken.capture.store._RECENT_BYTES", 1)
    monkeypatch.setattr("everytoken.store.captures.index._RECENT_BYTES", 1)
    monkeypatch.setattr("everytoken.capture.store._LONGEST_CHAIN", 40)
    turns = list(conversation(1))
    write(tmp_path, turns)
    assert read(tmp_path) == turns
    assert stored_bytes(tmp_path) < 3 * last_body_bytes(turns)


def test_the_cap_deletes_the_oldest_and_orphans_nothing(tmp_path):
    turns = list(conversation(1, turns=120))
    with closing(Store(tmp_path / "capture", max_bytes=400_000, max_age_s=None)) as store:
        for turn in turns:
            with store.batch():
                store.append(*turn)
            assert stored_bytes(tmp_path) <= 400_000
        assert store.deleted_bytes["cap"] > 0
    kept = read(tmp_path)
    assert 1 < len(kept) < len(turns)
    assert kept == turns[-len(kept) :]


def test_what_cannot_fit_deletes_nothing(tmp_path):
    write(tmp_path, [request("small")])
    with pytest.raises(NoRoomError):
        write(tmp_path, conversation(1, words=5000), max_bytes=2000)
    assert [entry.id for entry, _ in read(tmp_path)] == ["small"]


def test_two_proxies_share_a_folder_and_its_cap(tmp_path):
    quiet, busy = (Store(tmp_path / "capture", max_bytes=100_000, max_age_s=None) for _ in "12")
    with closing(quiet), closing(busy):
        with quiet.batch():
            quiet.append(*request("quiet", at=-1))
        for turn in conversation(1):
            with quiet.batch(), busy.batch():
                busy.append(*turn)
        assert busy.deleted_bytes["cap"] and stored_bytes(tmp_path) <= 100_000
    assert read(tmp_path)[0][0].id == "quiet"
    assert {loss.cause for loss in read_ledger(find([tmp_path])).losses} == {"cap"}


def test_files_are_private_and_expire(tmp_path, monkeypatch):
    (kept := tmp_path / "capture/mine.capture").parent.mkdir()
    kept.touch()
    with closing(Store(tmp_path / "capture", max_bytes=1 << 20, max_age_s=100)) as store:
        with store.batch():
            store.append(*request("a"))
        (file,) = tmp_path.glob("capture/everytoken-*")
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        now = time.time()
        for age_s, is_there in ((50, True), (101, False)):
            monkeypatch.setattr(time, "time", lambda age_s=age_s: now + age_s)
            with store.batch():
                store.expire()
            assert file.exists() == is_there
    assert kept.exists()


def test_a_full_disk_leaves_no_half_frame(tmp_path, monkeypatch):
    turns, real_write = list(conversation(1, turns=3)), os.write

    def fill_up(descriptor, data):
        real_write(descriptor, data[:20])
        raise OSError(errno.ENOSPC, "full")

    store = Store(tmp_path / "capture", max_bytes=1 << 20, max_age_s=None)
    with closing(store), store.batch():
        store.append(*turns[0])
        with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
            patch.setattr(os, "write", fill_up)
            store.append(*turns[1])
        store.append(*turns[2])
    with closing(index_of(tmp_path)) as index:
        assert not index.warnings
    assert read(tmp_path) == [turns[0], turns[2]]


def test_a_cut_file_gives_what_is_whole(tmp_path):
    turns = list(conversation(1, turns=3))
    (file,) = write(tmp_path, turns).glob("capture/*")
    file.write_bytes(file.read_bytes()[:-5])
    assert read(tmp_path) == turns[:2]
    with closing(index_of(tmp_path)) as index:
        assert "cut short" in index.warnings[0]


def test_a_flipped_bit_never_gives_a_wrong_request(tmp_path):
    turns = list(conversation(1, turns=3, words=5))
    (file,) = write(tmp_path, turns).glob("capture/*")
    good = file.read_bytes()
    for at in range(0, len(good), 3):
        file.write_bytes(good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :])
        try:
            found = read(tmp_path)
        except UserError:
            continue
        for entry, content in found:
            assert any(entry == e and content in (None, c) for e, c in turns)


@pytest.mark.parametrize(
    ("start", "message"),
    [(b"everytoken capture 2\n", "upgrade"), (b"everytoken capture 1\r\n", "changed in copying")],
)
def test_another_format_is_named(tmp_path, start, message):
    (tmp_path / "a.capture").write_bytes(start + bytes(40))
    with pytest.raises(UserError, match=message):
        read(tmp_path)


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{"type": "mcp", "server_label": "x", "authorization": "HUSH"}]},
        {"tools": [{"type": "mcp", "headers": {"X-Anything": "HUSH"}}]},
        {"tools": [{"type": "mcp", "server_url": "https://u:HUSH@host/s/HUSH/mcp?key=HUSH"}]},
        {"tools": [{"type": "shell", "environment": {"domain_secrets": [{"value": "HUSH"}]}}]},
        {"mcp_servers": [{"type": "url", "url": "https://h/HUSH", "authorization_token": "HUSH"}]},
        {"data_sources": [{"parameters": {"authentication": {"key": "HUSH"}}}]},
        {"api_key": "HUSH", "temperature": float("nan"), "user": "\ud800"},
        {"extra_headers": {"Authorization": "HUSH"}},
        *(
            {place: {name: "HUSH"}}
            for place, name in zip(
                itertools.cycle(["metadata", "extra_body", "vendor_options"]),
                "user_api_key accessToken authToken key private_key Ocp-Apim-Subscription-Key "  # noqa: SIM905
                "OPENAIKEY jwt pwd passPhrase refresh_tokens sig x-amz-signature".split(),
            )
        ),
        {"metadata": {"note": "sk-proj-HUSH0123456789", "pin": 4455, "with": ["Bearer HUSH"]}},
        {"metadata": {"db": "Server=db;User Id=me;Password=HUSH", "s": '{"apiKey": "HUSH"}'}},
        {"extra_body": {"args": ["--api-key", "HUSH"], "sent": [["X-Api-Key", "HUSH"]]}},
        {"extra_body": {"vars": [{"name": "API_TOKEN", "value": "HUSH"}]}},
        {"extra_body": {"base_url": "https://me:HUSH@h/v1", "db": "postgres://me:HU/SH@h/db"}},
        {"metadata": {"hook": "see https://h/services/HUSH and https://h/#access_token=HUSH"}},
    ],
)
def test_credentials_leave_a_body(fields):
    messages = [{"role": "user", "content": "héllo"}]
    cleaned = without_credentials(json.dumps({"messages": messages, **fields}).encode())
    assert b"HU" not in cleaned
    assert json.loads(cleaned)["messages"] == messages


@pytest.mark.parametrize(
    ("url", "kept"),
    [
        (
            "https://me:HUSH@h/cat.png?w=512&X-Amz-Signature=HUSH&sig=ab#HUSH",
            "https://h/cat.png?w=512",
        ),
        (
            "https://h/file/bot123:HUSH/token/HUSH/cat.png;s=HUSH",
            "https://h/file/-/token/-/cat.png",
        ),
        ("https://h:8443/0HUSH123456789abcdef/raw?HUSH", "https://h:8443/-/raw"),
        ("https://h:8443/@me/cat.png", "https://h:8443/@me/cat.png"),
    ],
)
def test_credentials_leave_the_url_of_an_image(url, kept):
    def bodies(url):
        chat = {"type": "image_url", "image_url": {"url": url}}
        shown = {"type": "image", "source": {"type": "url", "url": url}}
        for part in (chat, {"type": "tool_result", "content": [shown]}):
            yield {"messages": [{"role": "user", "content": [part]}]}
        yield {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": url}]}]}

    cleaned = [without_credentials(json.dumps(body).encode()) for body in bodies(url)]
    assert list(map(json.loads, cleaned)) == list(bodies(kept))


def test_a_body_without_credentials_keeps_its_bytes():
    schema = {"properties": {"password": {"type": "string"}, "url": {"type": "string"}}}
    tools = [
        {"type": "function", "function": {"name": "log_in", "parameters": schema}},
        {"type": "function", "name": "log_in", "parameters": schema},
        {"name": "log_in", "input_schema": schema},
    ]
    fields = {"tools": tools, "max_tokens": 5, "return_token_ids": True, "author": "me"}
    fields |= {"add_special_tokens": False, "metadata": {"page_url": "https://example.org/a"}}
    fields |= {"prompt_cache_key": "k", "stop_token_ids": [2], "min_tokens": "5", "top_k": 4}
    fields |= {"thinking": {"budget_tokens": 9}, "stop": ["password:"], "system": "Bearer of news"}
    body = json.dumps(fields, indent=3).encode()
    assert without_credentials(body) is body


@pytest.mark.parametrize("body", [b'{"api_key": "HUSH"', b'["HUSH"]', b"HUSH"])
def test_a_body_that_cannot_be_checked_is_not_kept(body):
    assert without_credentials(body) is None
