"""Responses recorded from real engines, and a plain reading of them to check the proxy against.

The model is SmolLM2-135M-Instruct, and llama.cpp is build 9222. A case that ends in `_noids` is its
twin's request without `return_token_ids`. `vllm_xargs.script` in a request forced the sampled ids.
"""

import json
import re
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from everytoken.meter.facts import Facts
from everytoken.meter.tap import Tap
from everytoken.meter.timeline import Timeline
from everytoken.wire.negotiation import Negotiation
from everytoken.wire.reader import Reader
from everytoken.wire.request import CHAT, COMPLETIONS, MESSAGES, RESPONSES, read_request

FOLDER = Path(__file__).with_name("streams")
_PATH_OF_PREFIX = {"comp": COMPLETIONS, "messages": MESSAGES, "responses": RESPONSES}
_VARYING = re.compile(rb'"(id|created|created_at)":("[^"]*"|\d+)|"logprob":[-\d.e]+')


@dataclass(frozen=True)
class Recording:
    name: str  # such as vllm-0.18.1/chat_stop

    def __repr__(self):
        return self.name

    @property
    def path(self):
        return _PATH_OF_PREFIX.get(self.name.split("/")[1].split("_")[0], CHAT)

    @property
    def request(self):
        return (FOLDER / f"{self.name}.request.json").read_bytes()

    @property
    def is_stream(self):
        return (FOLDER / f"{self.name}.response.sse").exists()

    @property
    def response(self):
        return (FOLDER / f"{self.name}.response.{'sse' if self.is_stream else 'json'}").read_bytes()

    @property
    def twin(self):
        """The same request with `return_token_ids`."""
        name = self.name.removesuffix("_noids")
        return Recording(name if Recording(name) in ALL else f"{name}_skip")


ALL = [
    Recording(str(file.relative_to(FOLDER)).removesuffix(".request.json"))
    for file in sorted(FOLDER.glob("*/*.request.json"))
]
WITHOUT_IDS = [recording for recording in ALL if recording.name.endswith("_noids")]


def steady(data):
    """Without what differs between two answers to one request."""
    return _VARYING.sub(b"", data)


def data_lines(stream):
    """Each event's data, by the parsing rules of the HTML standard."""
    events, lines = [], []
    for line in re.split(r"\r\n|\r|\n", stream.decode("utf-8-sig", errors="replace"))[:-1]:
        name, _, value = line.partition(":")
        if not line and lines:
            events.append("\n".join(lines))
            lines = []
        elif name == "data":
            lines.append(value.removeprefix(" "))
    return events


def payloads(stream):
    return [json.loads(data) for data in data_lines(stream) if data != "[DONE]"]


def ids_by_choice(events):
    ids = {}
    for event in events:
        for choice in event.get("choices", ()):
            if choice.get("token_ids"):
                ids.setdefault(choice["index"], []).extend(choice["token_ids"])
    return ids


def tap_for(path, body, *, added=None, always_ids=False, negotiation=None):
    """The proxy's measuring without its sockets. The request arrives at time 0."""
    facts = Facts(id="id", endpoint=path, started_at=0.0, model="m")
    facts.request = request = read_request(path, body)
    timeline, negotiation = Timeline(facts, lambda: 0), negotiation or Negotiation()
    reader = Reader(request, added or negotiation.offers(request, 0)[0], always_ids=always_ids)
    return Tap(timeline, reader, negotiation=negotiation, max_event_bytes=1 << 26), timeline


def replay(path, body, reads, **options):
    """What the client gets from these reads of a stream, and the record.

    A read may be a pair, of its time in milliseconds and its bytes.
    """
    tap, timeline = tap_for(path, body, **options)
    timed = (read if isinstance(read, tuple) else (0, read) for read in reads)
    sent = b"".join(tap.feed(read, round(at_ms * 1e6)) for at_ms, read in timed) + tap.flush(0)
    timeline.end()
    return sent, timeline.snapshot()


def cut(data, places):
    edges = sorted({0, len(data), *(place % (len(data) + 1) for place in places)})
    return [data[start:end] for start, end in pairwise(edges)]
