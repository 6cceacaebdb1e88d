"""Check that `explain` stays under 1 GB on a million backlogged requests, with their steps.

    python -m benchmarks.explain.scale [--requests N] [--folder DIR]

The scheduler's model serves twenty tenants in five places, with a burst for every 300 requests.
That run is repeated end to end: 1.7 GB at the default. Exits with 1 on a miss.
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

import msgspec
from msgspec.structs import replace

from benchmarks.report_scale import MILLION, MOST_BYTES, cost
from everytoken.store.folder import STEPS, TRACES, new_name
from everytoken.store.steps import Frame, decode_frame
from tests.explain.scheduler import EPOCH, Sent, Served, serve

_PER_RUN = 5000


def _run(requests: int) -> Served:
    draw, at = random.Random(0), 0.0
    sent = []
    for number in range(requests):
        if number % 340 < 40:
            sent.append(Sent(str(number), at, 500, 20, tenant="batch"))
        else:
            at += draw.expovariate(1 / 0.13)
            sizes = draw.randint(50, 300), draw.randint(5, 25)
            sent.append(Sent(str(number), at, *sizes, tenant=f"tenant-{number % 20}"))
    return serve(sent, slots=5, pace_s=lambda n: 0.012 + 0.0016 * n, instance="0123456789abcdef")


def _later(line: bytes, *, seconds: float, stays: int, events: int) -> Frame:
    frame = decode_frame(line)
    frame.now, frame.next = frame.now + seconds, frame.next + events
    for step in frame.steps:
        step.start, step.end = round(step.start + seconds, 6), round(step.end + seconds, 6)
        for read in step.reads:
            read.stay, read.tag = read.stay + stays, read.tag + stays
    for stay in frame.stays:
        stay.number, stay.tag = stay.number + stays, stay.tag + stays
        for times in (ends := [stay.sent, stay.left]), stay.holds, stay.decodes:
            times[:] = (round(each + seconds, 6) for each in times)
        stay.sent, stay.left = ends
    return frame


def write_run(folder: Path, requests: int) -> int:
    """Returns how many it wrote, in whole runs."""
    run = _run(min(_PER_RUN, requests))
    run.sort(key=lambda trace: trace.started_at + trace.duration_s)
    last, lines = decode_frame(run.steps[-1]), msgspec.json.Encoder().encode_lines
    for number in range(repeats := requests // len(run)):
        seconds, stays = number * round(last.now + 1), number * len(run)
        (folder / new_name(TRACES, at=EPOCH + seconds)).write_bytes(
            lines(
                replace(
                    trace,
                    id=f"{trace.steps_tag + stays:032x}",
                    started_at=trace.started_at + seconds,
                    steps_tag=trace.steps_tag + stays,
                )
                for trace in run
            )
        )
        events = number * last.next
        (folder / new_name(STEPS, at=EPOCH + seconds)).write_bytes(
            lines(_later(line, seconds=seconds, stays=stays, events=events) for line in run.steps)
        )
    return repeats * len(run)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=MILLION)
    parser.add_argument("--folder", help="where the traces go for the time of the run")
    options = parser.parse_args()
    if options.requests < 1:
        parser.error("--requests must be at least 1")
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        requests = write_run(Path(scratch), options.requests)
        took = cost(sys.executable, "-m", "everytoken", "explain", scratch, "--json")
    told = json.loads(took.output)["told_count"]
    print(
        f"{told:,} of {requests:,} requests by their steps: {took.cpu_s:.1f} s of CPU, "
        f"{took.peak_bytes / 1e6:.0f} MB at the peak"
    )
    return int(told != requests or took.peak_bytes >= MOST_BYTES)


if __name__ == "__main__":
    sys.exit(main())
