"""Check that `report` and `explain` keep up with a month of a fleet.

    python -m benchmarks.report_scale [--peer CHECKOUT] [--requests N] [--tokens N] [--folder DIR]

The traces are synthetic, in the proxy's format, with a time and an id for every token: 5 GB at
the defaults. Each command must stay under 1 GB, and take no more CPU than in the peer, a checkout
of another release. Then the run is made ten times as long, by links to its oldest file under older
names, and each must give its last hour in 3 s of CPU. Exits with 1 on a miss.

Give a folder in memory, such as /dev/shm. Where traces leave the page cache, whichever release is
ahead reads the disk for both, and any ratio comes out near 1.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from everytoken.meter.formulas import tier_of, time_per_output_token
from everytoken.meter.record import Choice, Record
from everytoken.store.books import keep_stops
from everytoken.store.folder import TRACES, new_name
from everytoken.store.receipts import Receipt, receipt_of, write_receipt
from everytoken.store.seal import sealed

MILLION = 1_000_000
MOST_BYTES, MOST_HOUR_S = 1e9, 3.0

_PER_FILE = 4000  # about the 16 MiB at which the proxy begins a new file
_FIRST_AT = 1.8e9
_APART_S = 30 * 86_400 / (10 * MILLION)  # ten million requests a month


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_bytes: int
    output: bytes


def _records(first: int, count: int, mean_tokens: int) -> Iterator[Record]:
    """Tokens about 25 ms apart, of which 1 in 100 waits up to 2 s behind another's prefill."""
    random = np.random.default_rng(first)
    lengths = random.integers(mean_tokens // 2 + 1, mean_tokens * 3 // 2 + 1, count).tolist()
    gaps_us = random.lognormal(np.log(25_000), 0.2, sum(lengths)).astype(np.int64)
    stalled = random.random(len(gaps_us)) < 0.01
    gaps_us[stalled] += random.integers(2_000_000, size=stalled.sum())
    ids = random.integers(248_320, size=2 * mean_tokens).tolist()
    prompts = random.integers(1000, 32_000, count).tolist()
    for number, gaps, prompt_tokens in zip(
        range(first, first + count),
        np.split(gaps_us, np.cumsum(lengths)[:-1]),
        prompts,
        strict=True,
    ):
        times_us = (gaps.cumsum() + 100 * prompt_tokens).tolist()
        tokens, ttft_s, end_s = len(times_us), times_us[0] / 1e6, times_us[-1] / 1e6
        choice = Choice(
            index=0,
            output_tokens=tokens,
            finish_reason="stop",
            tpot_s=time_per_output_token(ttft_s, end_s, tokens),
            chunk_at_us=times_us,
            chunk_tokens=[1] * tokens,
            chunk_kinds="c" * tokens,
            token_ids=ids[:tokens],
        )
        yield Record(
            id=f"{number:032x}",
            started_at=_FIRST_AT + number * _APART_S,
            endpoint="/v1/chat/completions",
            model="synthetic",
            tenant=f"tenant-{number % 20}",
            instance="synthetic",
            stream=True,
            outcome="cancelled" if number % 200 == 199 else "ok",
            status=200,
            duration_s=end_s,
            ttft_s=ttft_s,
            first_answer_s=ttft_s,
            prompt_tokens=prompt_tokens,
            tier=tier_of(prompt_tokens),
            output_tokens=tokens,
            count_source="ids",
            ids_complete=True,
            prompt_hash=f"{number:032x}",
            choices=[choice],
        )


def write_traces(folder: Path, requests: int, mean_tokens: int) -> int:
    """Returns the bytes written. Answers repeat from file to file, which spares making them."""
    encoder = msgspec.json.Encoder()
    records = list(_records(0, min(_PER_FILE, requests), mean_tokens))
    for record in records:
        record.choices = msgspec.Raw(encoder.encode(record.choices))
    keep_stops(folder)
    written = 0
    for first in range(0, requests, _PER_FILE):
        for number, record in enumerate(records, first):
            record.id = record.prompt_hash = f"{number:032x}"
            record.started_at = _FIRST_AT + number * _APART_S
        # A proxy writes a line when its request ends.
        ended = sorted(records[: requests - first], key=lambda r: r.started_at + r.duration_s)
        path = folder / new_name(TRACES, at=records[0].started_at)
        lines, receipt = [sealed(encoder.encode(each)) for each in ended], Receipt(is_sealed=True)
        written += path.write_bytes(b"".join(lines))
        receipt.add(lines)
        write_receipt(receipt_of(path), receipt)
    return written


def cost(*command: str | Path, env: dict[str, str] | None = None) -> Cost:
    started = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=env) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    cpu_s = usage.ru_utime + usage.ru_stime
    return Cost(time.monotonic() - started, cpu_s, usage.ru_maxrss * 1024, output)


def _measure(label: str, *arguments: str | Path, checkout: Path | None = None) -> Cost:
    env = {**os.environ, "PYTHONPATH": str(checkout / "proxy")} if checkout else None
    took = cost(sys.executable, "-m", "everytoken", *arguments, "--json", env=env)
    print(
        f"{label:26} {took.cpu_s:6.1f} s of CPU, {took.wall_s:6.1f} s in all, "
        f"{took.peak_bytes / 1e6:4.0f} MB at the peak",
        flush=True,
    )
    return took


def _counted(took: Cost) -> int:
    result = json.loads(took.output)
    return result["total"]["requests"] if "total" in result else result["request_count"]


def _whole_run(run: Path, requests: int, peer: Path | None) -> Iterator[str]:
    """Yields the misses."""
    page = ("--by", "tenant", "--html", run.parent / "page.html")
    for name, options in (("report", page), ("explain", ())):
        with ThreadPoolExecutor() as pool:  # at the same time, so that the machine's drift cancels
            label = f"{name}, by the peer"
            beside = peer and pool.submit(_measure, label, name, run, *options, checkout=peer)
            ours = _measure(name, name, run, *options)
        if _counted(ours) != requests:
            yield f"{name} counts {_counted(ours):,} requests"
        if ours.peak_bytes >= MOST_BYTES:
            yield f"{name} takes over {MOST_BYTES / 1e9:g} GB"
        if beside:
            theirs = beside.result()
            print(f"{name} takes {ours.cpu_s / theirs.cpu_s:.2f} times the peer's CPU")
            if ours.cpu_s > theirs.cpu_s and requests >= MILLION:
                yield f"{name} is slower than the peer"


def _last_hour(run: Path, requests: int) -> Iterator[str]:
    """Yields the misses."""
    oldest, *others = sorted(run.glob(f"*{TRACES}"))
    for number in range(9 * (1 + len(others))):
        os.link(oldest, link := run / new_name(TRACES, at=_FIRST_AT - 1 - number))
        os.link(receipt_of(oldest), receipt_of(link))
    count = min(round(3600 / _APART_S), requests // 4)
    since = datetime.fromtimestamp(_FIRST_AT + (requests - count - 0.5) * _APART_S, timezone.utc)
    print(f"the last {count:,} requests of {10 * requests:,}")
    for name in ("report", "explain"):
        took = _measure(f"{name} --since", name, run, "--since", since.isoformat())
        if _counted(took) != count:
            yield f"{name} --since counts {_counted(took):,} requests"
        if took.cpu_s >= MOST_HOUR_S and requests >= MILLION:
            yield f"{name} --since takes over {MOST_HOUR_S:g} s"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer", type=Path, help="a checkout of the release to compare with")
    parser.add_argument("--requests", type=int, default=MILLION)
    parser.add_argument("--tokens", type=int, default=250, help="mean output tokens a request")
    parser.add_argument("--folder", help="where the traces go for the time of the run")
    options = parser.parse_args()
    if options.requests < 4 or options.tokens < 2:
        parser.error("--requests must be at least 4, and --tokens at least 2")
    if options.peer and not (options.peer / "proxy/everytoken").is_dir():
        parser.error(f"{options.peer} is no checkout of everytoken")
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        run = Path(scratch, "run")
        run.mkdir()
        size = write_traces(run, options.requests, options.tokens)
        print(f"{options.requests:,} requests of {options.tokens} tokens, {size / 1e9:.2f} GB")
        misses = [*_whole_run(run, options.requests, options.peer)]
        misses += _last_hour(run, options.requests)
    for miss in misses:
        print(f"MISSED: {miss}")
    if options.requests < MILLION:
        print("the targets of time are for a million requests, and are not judged")
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
