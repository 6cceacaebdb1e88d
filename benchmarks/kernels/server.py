"""The whole-server table: real vLLM with Qwen3.5-27B's shape and dummy weights, through the proxy.

Variants compile side by side, then each runs alone, under the locked flags. It takes 0.9 of the
card's memory, and leaves the rest to those that wait.

Usage: python -m benchmarks.kernels.server [--out FOLDER] [VARIANT ...]
"""

import argparse
import collections
import contextlib
import fcntl
import gzip
import json
import math
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from benchmarks.kernels.model import write_model
from tests.support.proxy import running_proxy
from tests.support.real_engine import free_port

TIERS = (6315, 13295, 21562)  # mean prompt tokens
SHORT = (2048, 3072)  # one chunk each, from the least that takes 8 bits
TEN_AT_ONCE = [TIERS[0]] * 2 + [TIERS[1]] * 5 + [TIERS[2]] * 3  # by the tiers' weights
OUTPUT_TOKENS = 250
PROFILED_STEPS = 10
SIDE_BY_SIDE = 4  # each holds about 3 GB as it waits, and a tenth of an H200 is 14
FLAGS = """
    --dtype bfloat16 --max-model-len 32768 --max-num-seqs 128 --max-num-batched-tokens 4096
    --gpu-memory-utilization 0.9 --load-format dummy --language-model-only
    --gdn-prefill-backend triton --max-cudagraph-capture-size 16 --host 127.0.0.1
    --worker-cls benchmarks.kernels.turn.WaitingWorker
"""
ALL = {"EVERYTOKEN_KERNELS": "all"}
VARIANTS = {
    "ours": (ALL, []),
    "auto": ({"EVERYTOKEN_KERNELS": "auto"}, []),
    "flash": ({}, ["--attention-backend", "FLASH_ATTN"]),
    "triton": ({}, ["--attention-backend", "TRITON_ATTN"]),
    "int8-cache": (ALL | {"EVERYTOKEN_KV_CACHE": "int8"}, []),
    "int8-prefill": (ALL | {"EVERYTOKEN_PREFILL": "int8"}, []),
    "fp8-prefill": (ALL | {"EVERYTOKEN_PREFILL": "fp8"}, []),
}
COLUMNS = ["Variant", "TTFT ms", "TPOT ms", "tok/s", "10 at once", "First TTFT", "Short TTFT"]
COLUMNS += ["Cache", "Requests"]
client = httpx.Client(timeout=600, trust_env=False)


class Engine:
    """Starts at once, and takes the card at `wait_until_ready`."""

    def __init__(self, name, model, out):
        variables, flags = VARIANTS[name]
        self.traces, self.log = model.parent / name, out / f"{name}.log"
        self.turn = (model.parent / f"{name}.turn").open("w")
        fcntl.flock(self.turn, fcntl.LOCK_EX)
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        profiler = {"profiler": "torch", "torch_profiler_dir": str(self.traces)}
        profiler |= {"torch_profiler_with_stack": False}
        profiler |= {"torch_profiler_dump_cuda_time_total": False}
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
        command += FLAGS.split()
        command += [*flags, "--port", str(port), "--profiler-config", json.dumps(profiler)]
        paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
        env = {key: value for key, value in os.environ.items() if not key.startswith("EVERYTOKEN_")}
        env |= {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "VLLM_NO_USAGE_STATS": "1"}
        env |= {"BENCHMARK_TURN_FILE": self.turn.name, "VLLM_ENGINE_READY_TIMEOUT_S": "3600"}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command,
                cwd=model.parent,
                env=env | variables,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _wait(self, condition):
        """Whether it came to hold before the process ended."""
        while self.process.poll() is None:
            with contextlib.suppress(httpx.TransportError):
                if condition():
                    return True
            time.sleep(0.2)
        return False

    def wait_until_chosen(self):
        self._wait(lambda: "kernels in use" in self.log.read_text())

    def wait_until_compiled(self):
        self._wait(Path(self.turn.name).with_suffix(".waiting").exists)

    def wait_until_ready(self):
        self.turn.close()
        if not self._wait(lambda: client.get(f"{self.url}/health").is_success):
            raise RuntimeError(f"vLLM did not start:\n{self.log.read_text()[-3000:]}")

    def stop(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def kernels(self, output_tokens):
        """The card's kernels during one long request, in order."""
        client.post(f"{self.url}/start_profile").raise_for_status()
        generate(self.url, TIERS[-1], output_tokens)
        client.post(f"{self.url}/stop_profile").raise_for_status()
        trace = max(self.traces.glob("*rank*.json.gz"), key=lambda path: path.stat().st_mtime)
        events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
        return sorted((e for e in events if e.get("cat") == "kernel"), key=lambda e: e["ts"])


def generate(url, prompt_tokens, output_tokens):
    """The request's TTFT and TPOT, in milliseconds."""
    body = {"prompt": random.choices(range(1000, 200_000), k=prompt_tokens), "temperature": 0}
    body |= {"max_tokens": output_tokens, "ignore_eos": True, "stream": True}
    start = time.perf_counter()
    with client.stream("POST", f"{url}/v1/completions", json=body) as response:
        response.raise_for_status()
        lines = [(time.perf_counter(), line) for line in response.iter_lines()]
    times = [at for at, line in lines if '"choices"' in line]
    if not any('"finish_reason":"length"' in line for _, line in lines):
        raise RuntimeError(f"a request ended early: {lines[-3:]}")
    return 1e3 * (times[0] - start), 1e3 * (times[-1] - times[0]) / max(output_tokens - 1, 1)


def time_by_kernel(kernels, steps):
    """Milliseconds and launches a step. Where kernels overlap, the one that ends first pays."""
    spent, calls, reached = collections.Counter(), collections.Counter(), 0
    for kernel in kernels:
        end, name = kernel["ts"] + kernel["dur"], kernel["name"][:60]
        name += f" {kernel['args']['grid'][0]}" if name == "_linear" else ""
        spent[name] += max(0, end - max(reached, kernel["ts"])) / 1000 / steps
        calls[name] += 1 / steps
        reached = max(reached, end)
    return {name: [round(ms, 3), round(calls[name], 1)] for name, ms in spent.most_common()}


def capacity(log):
    """vLLM logs a quarter of its pages' tokens. A request takes three more pages, for GDN."""
    tokens = int(re.search(r"KV cache size: ([\d,]+)", log)[1].replace(",", ""))
    page = int(re.search(r"attention block size to (\d+)", log)[1])
    held = [4 * tokens // page // (math.ceil((n + OUTPUT_TOKENS) / page) + 3) for n in TIERS]
    return {"cache_tokens": tokens, "requests_held": held}


def measure(engine, repeats, profiled):
    result = {**capacity(engine.log.read_text()), "tiers": []}
    with running_proxy(engine.url) as proxy:
        result["first_ttft_ms"] = generate(proxy.url, TIERS[0], 2)[0]
        for length in TIERS:
            ttft, tpot = generate(proxy.url, length, OUTPUT_TOKENS)
            ttft = statistics.median(
                [ttft, *(generate(proxy.url, length, 2)[0] for _ in range(repeats - 1))]
            )
            rate = 1e3 * OUTPUT_TOKENS / (ttft + tpot * (OUTPUT_TOKENS - 1))
            result["tiers"].append({"ttft_ms": ttft, "tpot_ms": tpot, "tok_s": rate})
        result["short_ttft_ms"] = [
            statistics.median(generate(proxy.url, length, 2)[0] for _ in range(repeats))
            for length in SHORT
        ]
        start = time.perf_counter()
        with ThreadPoolExecutor(len(TEN_AT_ONCE)) as pool:
            list(pool.map(lambda length: generate(proxy.url, length, OUTPUT_TOKENS), TEN_AT_ONCE))
        result["ten_tok_s"] = len(TEN_AT_ONCE) * OUTPUT_TOKENS / (time.perf_counter() - start)
    if profiled:
        prefill = engine.kernels(1)
        decode = engine.kernels(1 + PROFILED_STEPS)[len(prefill) :]
        result["prefill"] = time_by_kernel(prefill, 1)
        result["decode"] = time_by_kernel(decode, PROFILED_STEPS)
    return result


def row(name, result):
    def tiers(figure, digits):
        return " / ".join(f"{tier[figure]:,.{digits}f}" for tier in result["tiers"])

    cells = [name, tiers("ttft_ms", 0), tiers("tpot_ms", 2), tiers("tok_s", 1)]
    cells += [f"{result['ten_tok_s']:.1f}", f"{result['first_ttft_ms']:,.0f}"]
    cells += [" / ".join(f"{ttft:,.0f}" for ttft in result["short_ttft_ms"])]
    cells += [f"{result['cache_tokens']:,}", " / ".join(map(str, result["requests_held"]))]
    return f"| {' | '.join(cells)} |"


def measure_in_turn(names, arguments):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        write_model(model := Path(folder, "model"))
        engines = {}
        for name in sorted(names, key=lambda name: name != "auto"):
            engines[name] = Engine(name, model, arguments.out.resolve())
            stack.callback(engines[name].stop)
            if name == "auto":  # its trials are timed, so they need the card to themselves
                engines[name].wait_until_chosen()
        for engine in engines.values():
            engine.wait_until_compiled()
        for name, engine in engines.items():
            try:
                engine.wait_until_ready()
                yield name, measure(engine, arguments.repeats, name in arguments.profile.split(","))
            except (RuntimeError, httpx.HTTPError) as error:
                print(f"{name} failed: {error}", flush=True)
            engine.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("variants", nargs="*", metavar="VARIANT", help=", ".join(VARIANTS))
    parser.add_argument("--out", type=Path, default=Path("server-results"), help="logs and JSON")
    parser.add_argument("--repeats", type=int, default=3, help="TTFT is the median of these")
    parser.add_argument("--profile", default="ours,flash", help="the variants to profile")
    arguments = parser.parse_args()
    names = arguments.variants or list(VARIANTS)
    if unknown := {*names} - {*VARIANTS}:
        parser.error(f"no such variant: {', '.join(unknown)}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(2))
    results = {}
    print(f"| {' | '.join(COLUMNS)} |")
    for first in range(0, len(names), SIDE_BY_SIDE):
        for name, result in measure_in_turn(names[first : first + SIDE_BY_SIDE], arguments):
            results[name] = result
            print(row(name, result), flush=True)
            (arguments.out / "server.json").write_text(json.dumps(results, indent=1))
    return int(len(results) < len(names))


if __name__ == "__main__":
    sys.exit(main())
