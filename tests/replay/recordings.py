"""Recordings written straight to a store, and the means to make real ones."""

import json
from contextlib import closing

import httpx

from everytoken import traces
from everytoken.capture.store import Store
from everytoken.store.captures.blocks import chains_of
from everytoken.store.captures.format import Content, Entry
from everytoken.store.captures.index import index_of
from tests.support.command import everytoken

CHAT = "/v1/chat/completions"
MESSAGES = "/v1/messages"
SECRET = {"EVERYTOKEN_SECRET": "a secret of the tests, long enough"}


def spelt(ids):
    return ",".join(map(str, ids)).encode()


def request(name, prompt=(5,), output=(6,), *, mode="full", at=0.0, body=None, **more):
    """An entry and its content."""
    fields = {"duration_s": 0.01, "endpoint": CHAT, "model": "m", **more}
    entry = Entry(
        id=str(name),
        started_at=1_800_000_000 + at,
        mode=mode,
        prompt_tokens=len(prompt),
        output_tokens=len(output),
        **fields,
    )
    content = Content(prompt_lengths=[len(prompt)])
    if mode == "shape":
        content.hashes = chains_of([spelt(prompt)], [spelt(output)], key=b"key")
        return entry, content
    body = {"model": "m", "stream": True, **(body or {"messages": [{"content": str(name)}]})}
    content.body = json.dumps(body).encode()
    content.prompts, content.outputs, content.logprobs = [spelt(prompt)], [spelt(output)], [None]
    return entry, content


def write(run, requests, *, max_bytes=1 << 30):
    store = Store(run / "capture", max_bytes=max_bytes, max_age_s=None)
    with closing(store), store.batch():
        for entry, content in requests:
            store.append(entry, content)
    return run


def read(run):
    with closing(index_of(run)) as index:
        return [(stored.entry, index.content(stored)) for stored in index.by_arrival()]


def replay(run, engine, *flags, out="out"):
    """The summary, and the traces by arrival."""
    ran = everytoken("replay", run, engine.url, "--out", run / out, "--json", *flags)
    assert ran.code == 0, ran.err
    return ran.json, sorted(traces.read(run / out), key=lambda trace: trace.started_at)


def stored_bytes(run):
    return sum(file.stat().st_size for file in run.glob("capture/*"))


def post(url, route, body, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items() if value}
    # Loading certificates would take longer than the request.
    plain = {"trust_env": False, "verify": False}
    return httpx.post(url + route, json=body, headers=headers, timeout=600, **plain)


def events_of(response):
    lines = response.text.split("\n")
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def converse(url, questions, *, system="Be brief. " * 20, session=None, fields=None, **headers):
    """A streamed chat, as a client that knows nothing of capture holds it."""
    messages = [{"role": "system", "content": system}]
    for question in questions:
        messages.append({"role": "user", "content": question})
        body = {"model": "m", "messages": messages, "stream": True, "temperature": 0}
        response = post(url, CHAT, body | (fields or {}), x_session_id=session, **headers)
        deltas = [c["delta"] for event in events_of(response) for c in event["choices"]]
        answer = "".join(delta.get("content") or "" for delta in deltas)
        messages.append({"role": "assistant", "content": answer})
    return messages
