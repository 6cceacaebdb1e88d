"""A model of vLLM's scheduler, which writes the traces that its requests would leave."""

from dataclasses import dataclass, field

import msgspec

from everytoken.meter.record import Choice, Record

EPOCH = 1_800_000_000.0
PACE_S, TOKEN_S = 0.02, 0.0002


@dataclass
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
    unread: int = 0
    times: list[float] = field(default_factory=list)


def streams(count=3, output=600, **fields):
    return [Sent(f"stream-{n}", n / 10, output=output, **fields) for n in range(count)]


def serve(requests, *, budget=4096, slots=64, hang=(0, 0), reports_cached=False, **keys):
    """`hang` is when the engine stops, and for how long. `keys` go into every trace."""
    waiting = sorted(requests, key=lambda each: each.at)
    for request in waiting:
        request.unread = request.prompt - request.cached
    running, now = [], 0.0
    while waiting or running:
        now = now if running else max(now, waiting[0].at)
        while waiting and waiting[0].at <= now and len(running) < slots:
            running.append(waiting.pop(0))
        left, stepping = budget, []
        for request in running:
            if request.paused[0] <= now < request.paused[1]:
                request.unread = request.prompt + len(request.times)
                continue
            read = min(left, request.unread)
            request.unread, left = request.unread - read, left - read
            stepping += [] if request.unread else [request]
        now += PACE_S + (budget - left) * TOKEN_S
        if hang[1] and now >= hang[0]:
            now, hang = now + hang[1], (0, 0)
        for request in stepping:
            request.times.append(now)
        running = [r for r in running if len(r.times) < r.output and r.leaves_at > now]
    return [_trace(request, reports_cached, keys) for request in requests]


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
        choices=[choice] if times else [],
        **keys,
    )


def write(folder, traces):
    folder.mkdir(parents=True, exist_ok=True)
    in_order = sorted(traces, key=lambda trace: trace.started_at + trace.duration_s)
    (folder / "traces.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(in_order))
    return folder
