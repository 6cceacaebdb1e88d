"""Records, and an engine with a small byte-level vocabulary."""

import json
import tempfile
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
from msgspec.structs import replace

from everytoken.inspector.saved import SavedRun
from everytoken.meter.record import Choice, Record
from everytoken.selection import Selection
from everytoken.store.discovery import find
from tests.explain.scheduler import Sent, serve, streams

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>'
WORDS = ["<think>", "</think>", "<|im_end|>", " hmm", " Hello", " world", "\n", MARKUP, "\u202e"]
VOCABULARY = [bytes([byte]) for byte in range(256)] + [word.encode() for word in WORDS]
VOCABULARY.append("好好".encode()[2:4])  # the end of one character and the start of the next


def token(word):
    return VOCABULARY.index(word.encode())


class Engine:
    def __init__(self):
        self.calls = []
        self.reply = None
        self.vocabulary = VOCABULARY
        self.metrics = ""
        self.is_up, self.trouble, self.is_news_stale = True, "", False
        self.models = SimpleNamespace(listed={"m": None})
        self.client = httpx.AsyncClient(
            transport=httpx.MockTransport(self.answer), base_url="http://engine"
        )

    def answer(self, request):
        if request.url.path == "/metrics":
            return httpx.Response(200, text=self.metrics)
        assert request.url.path == "/detokenize"
        ids = json.loads(request.content)["tokens"]
        self.calls.append(ids)
        if isinstance(self.reply, Exception):
            raise self.reply
        text = b"".join(self.vocabulary[each] for each in ids).decode(errors="replace")
        return self.reply or httpx.Response(200, json={"prompt": text})


def choice(ids, kinds=None, at_ms=None, index=0, tpot_s=0.02):
    return Choice(
        index=index,
        output_tokens=len(ids),
        finish_reason="stop",
        tpot_s=tpot_s,
        chunk_at_us=[1000 * ms for ms in at_ms or range(100, 100 + 20 * len(ids), 20)],
        chunk_tokens=[1] * len(ids),
        chunk_kinds=kinds or "c" * len(ids),
        token_ids=ids,
    )


def record(name, *timed, **fields):
    choices = list(timed) or [choice([token(" Hello"), token(" world")])]
    base = Record(
        id=str(name),
        started_at=1_700_000_000.0,
        endpoint="/v1/chat/completions",
        model="m",
        stream=True,
        outcome="ok",
        status=200,
        duration_s=max(each.chunk_at_us[-1] for each in choices) / 1e6 + 0.01,
        ttft_s=0.1,
        prompt_tokens=10,
        tier="0-4K",
        output_tokens=sum(each.output_tokens for each in choices),
        choices=choices,
    )
    return replace(base, **fields)


class Open:
    def __init__(self, so_far):
        self.id = so_far.id
        self.so_far = self.facts = so_far
        self.snapshots = []

    def snapshot(self, *, chunks=True):
        self.snapshots.append(chunks)
        return replace(self.so_far, outcome=None)


def two_incidents(**keys):
    """Prompts of `a` at 3 s and of `c` at 12 s stall the same three streams of `b`."""
    long = [Sent("long", 3, 20_000, tenant="a"), Sent("other", 12, 10_000, tenant="c")]
    return serve([*streams(tenant="b"), *long], **keys)


def both_needed():
    """`b` holds most places and `c` the rest, so without either, `a` would not have waited."""
    held = [Sent(f"b-{n}", 0, output=400, tenant="b") for n in range(4)]
    held += [Sent(f"c-{n}", 0.1, output=400, tenant="c") for n in range(3)]
    return serve([*held, *(Sent(f"a-{n}", 1 + n, tenant="a") for n in range(6))], slots=7)


def tell_all(inspector, traces, *, steps=True):
    for trace in traces:
        inspector.ended(trace)
    for frame in traces.steps if steps else ():
        inspector.put_steps(frame)


@contextmanager
def saved_run(path, tokenizer=None, **selection):
    chosen = Selection(**selection)
    with tempfile.TemporaryFile() as scratch:
        yield SavedRun(
            find([path], chosen), chosen, name="run", tokenizer=tokenizer, scratch=scratch
        )
