"""One replay, from the first look at the engine to its summary."""

import asyncio
import contextlib
import gc
import resource
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import monotonic

import uvloop
from prometheus_client import CollectorRegistry

from everytoken.drive.replay.headers import sends_tenant
from everytoken.drive.replay.options import Options, Skip
from everytoken.drive.replay.plan import TENANTS_UNSENT, PlanWriter, unlike_load
from everytoken.drive.replay.progress import show_progress
from everytoken.drive.replay.recording import Outgoing, Recording, Target
from everytoken.drive.replay.schedule import Schedule
from everytoken.drive.replay.sender import Sender
from everytoken.drive.replay.summary import Summary, Tally
from everytoken.drive.replay.tokens import seed_of
from everytoken.drive.replay.trace_file import TraceFile
from everytoken.errors import UserError
from everytoken.files import indented_json, write_file
from everytoken.meter.record import Record
from everytoken.store.captures.format import Entry
from everytoken.store.replayed import PLAN_FILE, SUMMARY_FILE, Ending
from everytoken.store.trace_writer import TraceWriter

_NO_CAP = 1 << 36  # a run's own traces are never deleted to make room
_SWITCH_S = 0.001  # how long the thread that makes requests may keep the loop waiting

OnTrace = Callable[[Record, bool], None]  # with whether the recorded request was ok


def check_out(out: Path) -> None:
    """Two runs in one folder would be judged as one."""
    if out.exists() and not out.is_dir():
        raise UserError(f"--out {out} is not a folder")
    names = ("everytoken-*.jsonl", PLAN_FILE)
    if any(any(out.glob(f"{trial}{name}")) for trial in ("", "speed-*/") for name in names):
        raise UserError(f"--out {out} holds a run already: name a new folder")


def _check_models(recording: Recording, target: Target, options: Options, *, url: str) -> None:
    served = ", ".join(list(target.models)[:5])
    wanted = {options.model} if options.model else recording.models
    if target.models and wanted and not wanted & target.models.keys():
        names = ", ".join(sorted(wanted)[:5])
        raise UserError(f"{url} serves {served}, and not {names}: choose one with --model")
    if isinstance(recording, TraceFile) and not (options.model or target.models):
        raise UserError(f"{url} lists no model, and a Mooncake trace names none: give --model")


@contextlib.contextmanager
def _punctual() -> Iterator[None]:
    """Keep the interpreter and the limit on descriptors out of the way of the clock."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    interval_s = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_S)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        sys.setswitchinterval(interval_s)


async def _was_interrupted(schedule: Schedule, *, handles_signals: bool) -> bool:
    loop, playing = asyncio.get_running_loop(), asyncio.create_task(schedule.run())
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if handles_signals else ()
    before = {number: signal.getsignal(number) for number in numbers}
    caught = [number for number in numbers if before[number] != signal.SIG_IGN]  # as by nohup
    for number in caught:
        loop.add_signal_handler(number, playing.cancel)
    try:
        await asyncio.wait([playing])
    finally:
        playing.cancel()
        await asyncio.wait([playing])
        for number in caught:
            loop.remove_signal_handler(number)
            signal.signal(number, before[number])
    if not playing.cancelled():
        playing.result()
    return playing.cancelled()


def _sender_for(entry: Entry, recording: Recording, senders: list[Sender]) -> Sender:
    """What one replica served stays together, or failing that a session: both share a cache."""
    if recording.replicas % len(senders) == 0:
        return senders[recording.replica_of(entry) % len(senders)]
    return senders[seed_of(entry.session or entry.id) % len(senders)]


async def _look(senders: list[Sender], recording: Recording, options: Options) -> Target:
    targets = [await sender.look() for sender in senders]
    for sender, target in zip(senders, targets, strict=True):
        _check_models(recording, target, options, url=sender.url)
    return min(targets, key=lambda target: target.salts_messages)


async def replay(
    recording: Recording,
    *,
    urls: Sequence[str],
    out: Path,
    options: Options,
    on_trace: OnTrace | None = None,
    handles_signals: bool = False,
) -> Summary:
    check_out(out)
    tally, registry, plan = Tally(scale=options.scale), CollectorRegistry(), PlanWriter(out)
    engines, has_bodies = options.engines or len(urls), bool(recording.modes["full"])
    async with contextlib.AsyncExitStack() as stack:
        senders = [
            await stack.enter_async_context(Sender(url, options, hashes_prompts=has_bodies))
            for url in urls
        ]
        target = await _look(senders, recording, options)
        unlike = list(filter(None, [unlike_load(recording, options, engines=engines)]))
        notes: list[str] = []
        entries = (stored.entry for stored in recording.index.by_arrival())
        if any(entry.tenant and not sends_tenant(entry, options.headers) for entry in entries):
            # A bare engine knows no tenants.
            (unlike if target.is_behind_a_proxy else notes).append(TENANTS_UNSENT)
        writer = TraceWriter(out, keep_ids=True, max_bytes=_NO_CAP, registry=registry)
        stack.callback(writer.close)
        plan.begin(recording, options, engines=engines, unlike=unlike)

        async def send(outgoing: Outgoing, due_s: float | None) -> None:
            late_s = None if due_s is None else monotonic() - due_s

            def keep(record: Record) -> None:
                tally.open -= 1
                writer.ended(record)
                tally.add(outgoing, record, late_s=late_s)
                if on_trace:
                    on_trace(record, outgoing.entry.outcome == "ok")

            tally.open += 1
            await _sender_for(outgoing.entry, recording, senders).send(outgoing, keep)

        def skip(entry: Entry, reason: Skip) -> None:
            tally.skipped[reason] += 1
            plan.skipped(entry, reason)

        worker = stack.enter_context(ThreadPoolExecutor(1, thread_name_prefix="replay"))
        schedule = Schedule(
            recording, options=options, target=target, worker=worker, send=send, skip=skip
        )
        stack.enter_context(show_progress(tally, total=recording.index.requests, load=options.load))
        stack.enter_context(_punctual())
        interrupted = await _was_interrupted(schedule, handles_signals=handles_signals)
    if lost := registry.get_sample_value("everytoken_traces_dropped_total"):
        raise UserError(f"{lost:,.0f} traces could not be written to {out}")
    summary = tally.summary(
        recording,
        options,
        url=", ".join(sender.url for sender in senders),
        out=str(out),
        interrupted=interrupted,
        engines=engines,
        unlike=unlike,
        notes=notes,
    )
    plan.write(Ending(interrupted=interrupted, kept_up=summary.kept_up))
    write_file(out / SUMMARY_FILE, indented_json(summary))
    return summary


def play(
    recording: Recording,
    *,
    urls: Sequence[str],
    out: Path,
    options: Options,
    on_trace: OnTrace | None = None,
) -> Summary:
    """Blocks. On the main thread, a signal ends it early, with `interrupted` set."""
    is_main = threading.current_thread() is threading.main_thread()
    return uvloop.run(
        replay(
            recording,
            urls=urls,
            out=out,
            options=options,
            on_trace=on_trace,
            handles_signals=is_main,
        )
    )
