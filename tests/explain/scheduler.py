"""A model of vLLM's scheduler. It leaves traces, and tells its steps to the plugin's recorder."""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass, field
from math import inf

import msgspec
from msgspec.structs import replace

from everytoken.meter.record import Choice, Record
from everytoken.store.steps import Pacing, decode_frame
from everytoken_engine.scheduling.events import Poll
from everytoken_engine.scheduling.prefixes import Prefixes
from everytoken_engine.scheduling.recorder import Load, Progress, Recorder

EPOCH = 1_800_000_000.0
PACE_S, TOKEN_S = 0.02, 0.0002
_tags = itertools.count(1)


@dataclass(eq=False)
class Sent:
    id: str
    at: float
    prompt: int = 50
    output: int = 5
    cached: int = 0
    tenant: str | None = None
    stream: bool = True
    leaves_at: float = float("inf")
    paused: tuple[float, float] = (0, 0)  # it is preempted then, and read again afterwards
    document: Hashable = None  # prompts on one document begin alike
    tag: int = field(default_factory=lambda: next(_tags))  # 0 if it bypasses the proxy
    priority: int = 0  # only real vLLM heeds this and the next
    choices: int = 1  # they share `output`
    unread: int = 0
    computed: int = 0
    times: list[float] = field(default_factory=list)

    @property
    def size(self):
        return self.prompt + self.output

    def progress(self):
        hashes = [(self.document or self.id, n) for n in range(self.prompt // 128)]
        return Progress(self.computed, self.prompt + len(self.times), hashes)


class Served(list):
    """Traces, with the `steps` that a proxy would have stored beside them."""

    steps = ()

    def __add__(self, other):
        both = Served([*self, *other])
        both.steps = [*self.steps, *other.steps]
        return both


def streams(count=3, output=600, **fields):
    return [Sent(f"stream-{n}", n / 10, output=output, **fields) for n in range(count)]


def serve(
    requests,
    *,
    budget=4096,
    threshold=10**9,
    slots=64,
    cache=inf,
    hang=(0, 0),
    pauses=(),
    rank=0,
    reports_cached=False,
    decoding_takes_tokens=False,
    pace_s=lambda decoding: PACE_S,
    **keys,
):
    """`hang` is when the engine stops, and for how long. In `pauses`, a pacer lets it read nothing.

    `cache` is in tokens, and a request takes room for its whole answer. `keys` go into every trace.
    """
    prefixes = Prefixes(hash_tokens=128, block_tokens=128)
    recorder = Recorder(rank=rank, places=slots, budget=budget, prefixes=prefixes)
    coming = sorted(requests, key=lambda each: each.at)
    waiting, running, frames, now = [], [], [], 0.0
    while coming or waiting or running:
        now = now if running or waiting else max(now, coming[0].at)
        while coming and coming[0].at <= now:
            waiting.append(new := coming.pop(0))
            new.unread, new.computed, new.times = new.prompt - new.cached, new.cached, []
            recorder.joined(
                new.id, tag=new.tag, sent=new.at, prompt=new.prompt, progress=new.progress
            )
        left, tokens, paused, decoding = budget, {}, 0, 0
        is_reading = not any(since <= now < until for since, until in pauses)
        if decoding_takes_tokens:
            left -= sum(not request.unread for request in running)
        room, is_cache_full = cache - sum(each.size for each in running), False
        for request in [*running, *waiting[: slots - len(running)]]:
            if left and request in waiting and (room := room - request.size) < 0:
                is_cache_full = True
                break
            if request.paused[0] <= now < request.paused[1]:
                if request.computed:
                    recorder.preempted(request.id)
                request.unread, request.computed = request.prompt + len(request.times), 0
                paused += 1
            elif not request.unread:
                tokens[request.id], decoding = 1, decoding + 1
            elif read := min(left, threshold, request.unread) * is_reading:
                request.unread, left, tokens[request.id] = request.unread - read, left - read, read
                if request in waiting:
                    running.append(waiting.pop(0))
            request.computed += tokens.get(request.id, 0)
        is_cache_full |= paused > 0
        used = sum(each.size for each in running) / cache if cache < inf else 0.25
        counts = len(running) - paused, len(waiting) + paused
        load = Load(*counts, used, is_cache_full, not is_reading)
        recorder.planned(step := now, tokens, load, now)
        now += pace_s(decoding) + (budget - left) * TOKEN_S
        if hang[1] and now >= hang[0]:
            now, hang = now + hang[1], (0, 0)
        recorder.ended(step, now)
        for request in [*running, *waiting]:
            if request.id in tokens and not request.unread:
                request.times.append(now)
            if len(request.times) == request.output or request.leaves_at <= now:
                (running if request in running else waiting).remove(request)
                recorder.left(request.id, now)
        if not (coming or waiting or running) or now > (frames[-1].now if frames else 0) + 1:
            frames.append(recorder.frame(Poll({f.run: f.next for f in frames[-1:]}, 1e9), now))
    heard = [decode_frame(msgspec.json.encode(frame)) for frame in frames]
    for frame in heard:
        frame.pacing = Pacing(max_gap_s=1) if pauses else None
    return served(requests, heard, reports_cached=reports_cached, **keys)


def served(requests, frames, *, reports_cached=False, **keys):
    costs_s = {stay.tag: stay.engine_s for frame in frames for stay in frame.stays}
    traces = Served(
        replace(_trace(request, reports_cached, keys), engine_s=costs_s[request.tag])
        for request in requests
        if request.tag
    )
    added = {"instance": keys.get("instance"), "offset_s": EPOCH}
    traces.steps = [msgspec.json.encode(replace(frame, **added)) + b"\n" for frame in frames]
    return traces


def _trace(request, reports_cached, keys):
    times = [at - request.at for at in request.times if at < request.leaves_at]
    is_whole = len(times) == request.output
    shown = times if request.stream else []
    choice = Choice(
        index=0,
        output_tokens=len(times),
        chunk_at_us=[round(at * 1e6) for at in shown],
        chunk_tokens=[1] * len(shown),
        chunk_kinds="c" * len(shown),
    )
    return Record(
        id=request.id,
        started_at=EPOCH + request.at,
        endpoint="/v1/chat/completions",
        model="m",
        stream=request.stream,
        outcome="ok" if is_whole else "cancelled",
        status=200,
        duration_s=round(times[-1] + 0.001 if is_whole else request.leaves_at - request.at, 6),
        ttft_s=shown[0] if shown else None,
        prompt_tokens=request.prompt if times else None,
        cached_tokens=request.cached if reports_cached and times else None,
        output_tokens=len(times),
        tenant=request.tenant,
        steps_tag=request.tag,
        choices=[choice] if times else [],
        **keys,
    )


def write(folder, traces, steps=()):
    folder.mkdir(parents=True, exist_ok=True)
    in_order = sorted(traces, key=lambda trace: trace.started_at + trace.duration_s)
    (folder / "traces.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(in_order))
    if steps:
        (folder / "everytoken-20270115T080000.000000Z-00000000.steps").write_bytes(b"".join(steps))
    return folder
