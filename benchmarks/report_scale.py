"""Check that `everytoken report` reads a million requests in under a minute and under 1 GB.

    python -m benchmarks.report_scale [--requests N] [--tokens N] [--folder DIR]

The traces are synthetic, in the proxy's format, with a time and an id for every token: 5 GB at
the defaults. The peer is a loop that only calls `json.loads` on each line. Exits with 1 on a miss.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from everytoken.meter.formulas import tier_of, time_per_output_token
from everytoken.meter.record import Choice, Record

MILLION = 1_000_000
MOST_S, MOST_BYTES = 60, 1e9

_PER_FILE = 4000  # about the 16 MiB at which the proxy begins a new file
_EVERYTOKEN = (sys.executable, "-m", "everytoken")
_PEER = """
import json, pathlib, sys
for file in pathlib.Path(sys.argv[1]).iterdir():
    for line in file.open():
        json.loads(line)
"""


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
            started_at=1.8e9 + number / 10,
            endpoint="/v1/chat/completions",
            model="synthetic",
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
    """Returns the bytes written."""
    encoder = msgspec.json.Encoder()
    written = 0
    for first in range(0, requests, _PER_FILE):
        records = _records(first, min(_PER_FILE, requests - first), mean_tokens)
        written += (folder / f"{first:09}.jsonl").write_bytes(encoder.encode_lines(records))
    return written


def cost(*command: str | Path) -> Cost:
    started = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    cpu_s = usage.ru_utime + usage.ru_stime
    return Cost(time.monotonic() - started, cpu_s, usage.ru_maxrss * 1024, output)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=MILLION)
    parser.add_argument("--tokens", type=int, default=250, help="mean output tokens a request")
    parser.add_argument("--folder", help="where the traces go for the time of the run")
    options = parser.parse_args()
    if options.requests < 1 or options.tokens < 2:
        parser.error("--requests must be at least 1, and --tokens at least 2")
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        run = Path(scratch, "run")
        run.mkdir()
        size = write_traces(run, options.requests, options.tokens)
        print(f"{options.requests:,} requests of {options.tokens} tokens, {size / 1e9:.2f} GB")
        report = cost(*_EVERYTOKEN, "report", run, "--json", "--html", Path(scratch, "page.html"))
        peer = cost(sys.executable, "-c", _PEER, run)
    print(f"report --html: {report.wall_s:.1f} s, {report.peak_bytes / 1e6:.0f} MB at the peak")
    ratio = report.cpu_s / peer.cpu_s
    print(f"CPU: {report.cpu_s:.1f} s, {ratio:.2f} times the {peer.cpu_s:.1f} s of json.loads")
    counted = json.loads(report.output)["total"]["requests"]
    if counted != options.requests:
        print(f"MISSED: the report counts {counted:,} requests")
        return 1
    if options.requests < MILLION:
        print("the target is for a million requests, and is not judged")
        return 0
    met = report.wall_s < MOST_S and report.peak_bytes < MOST_BYTES
    print(f"{'met' if met else 'MISSED'}: under {MOST_S} s and under {MOST_BYTES / 1e9:g} GB")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
