"""The whole-server table: real vLLM with a Qwen3.5's shape and dummy weights, through the proxy.

Variants compile side by side, then each runs alone, under the contest's scheduler flags. It takes
0.8 of the card's memory, and leaves the rest to those that wait. With --pairs, two start at once,
with small caches and up to 32 requests or 128 in 8 bits, and one idles while the other is measured.

Usage: python -m benchmarks.kernels.server [OPTION ...] [VARIANT[:PART,...] ...]
"""

import argparse
import collections
import contextlib
import json
import random
import signal
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx

from benchmarks.kernels.engines import VARIANTS, Engine, client
from benchmarks.kernels.model import SHAPES, write_checkpoint
from tests.plugin import quantised
from tests.support.proxy import running_proxy

TIERS = (6315, 13295, 21562)  # mean prompt tokens
SHORT = (2048, 3072)  # one chunk each, from the least that takes 8 bits
BRIEF, TURN, TURNS = (64, 256, 500), 300, 8
TEN_AT_ONCE = [TIERS[0]] * 2 + [TIERS[1]] * 5 + [TIERS[2]] * 3  # by the tiers' weights
CROWDS, CROWD_PROMPT = (2, 4, 10, 32, 64, 128), 512
OUTPUT_TOKENS = 250
REPEATS = 3  # TTFT is the median of these
PROFILED_TOKENS = 11
SIDE_BY_SIDE = 6  # each holds about 3 GB as it waits


def pair_flags(*, eight_bit):
    cache, requests = (22, 128) if eight_bit else (5, 32)
    flags = f"--kv-cache-memory-bytes {cache}000000000 --max-num-seqs {requests}"
    return [*flags.split(), "--gpu-memory-utilization", "0.02"]


def words(count):
    return random.choices(range(1000, 200_000), k=count)


def stream(url, prompt, output_tokens):
    """For each token: the milliseconds until it came, and the number of its chunk."""
    body = {"prompt": words(prompt) if isinstance(prompt, int) else prompt, "temperature": 0}
    body |= {"max_tokens": output_tokens, "ignore_eos": True, "stream": True}
    body |= {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    start = time.perf_counter()
    with client.stream("POST", f"{url}/v1/completions", json=body) as response:
        response.raise_for_status()
        lines = [(time.perf_counter(), line) for line in response.iter_lines()]
    tokens = []
    for chunk, (at, line) in enumerate(each for each in lines if '"usage"' in each[1]):
        count = json.loads(line.removeprefix("data:"))["usage"]["completion_tokens"]
        tokens += [(1e3 * (at - start), chunk)] * (count - len(tokens))
    if len(tokens) != output_tokens:
        raise RuntimeError(f"a request ended early: {lines[-3:]}")
    return tokens


def ttft_ms(url, prompt):
    return stream(url, prompt, 2)[0][0]


def tiers(engine, url, lengths=TIERS):
    """Dummy weights cannot show how many drafts would be accepted, so drafts go by the step."""
    found = collections.defaultdict(list)
    for length in lengths:
        others = [ttft_ms(url, length) for _ in range(REPEATS - 1)]
        for _ in range(REPEATS):  # a first token that was held up would shorten the others' time
            (ttft, _), *_, (end, steps) = stream(url, length, OUTPUT_TOKENS)
            if ttft - max(others) < 0.05 * (end - ttft):
                break
        else:
            raise RuntimeError(f"first tokens kept coming late, after {length} tokens")
        found["step_ms"].append((end - ttft) / (steps if engine.drafts else OUTPUT_TOKENS - 1))
        median = statistics.median([ttft, *others])
        found["ttft_ms"].append(median)
        if not engine.drafts:
            found["tok_s"].append(1e3 * OUTPUT_TOKENS / (median + end - ttft))
    return found


def longest(engine, url):
    return tiers(engine, url, TIERS[-1:])


def short(engine, url):
    medians = [statistics.median(ttft_ms(url, size) for _ in range(REPEATS)) for size in SHORT]
    return {"short_ttft_ms": medians}


def turns(engine, url):
    """What agents send: brief prompts, and a few new tokens on a long history."""
    brief = [statistics.median(ttft_ms(url, size) for _ in range(TURNS)) for size in BRIEF]
    history, times = words(TIERS[1]), []
    for _ in range(1 + TURNS):
        times.append(ttft_ms(url, history))
        history += words(TURN)
    return {"brief_ttft_ms": brief, "turn_ttft_ms": [statistics.mean(times[1:])]}


def ten(engine, url):
    start = time.perf_counter()
    with ThreadPoolExecutor(len(TEN_AT_ONCE)) as pool:
        list(pool.map(lambda length: stream(url, length, OUTPUT_TOKENS), TEN_AT_ONCE))
    return {"ten_tok_s": [len(TEN_AT_ONCE) * OUTPUT_TOKENS / (time.perf_counter() - start)]}


def crowds(engine, url, counts=CROWDS):
    """A step while all the requests decode: after the last prompt, and before the first end."""
    steps = []
    for count in (each for each in counts if each <= engine.most_requests):
        with ThreadPoolExecutor(count) as pool:
            output = 70 + count // 2
            sent = [pool.submit(stream, url, CROWD_PROMPT, output) for _ in range(count)]
        last = max((each.result() for each in sent), key=lambda tokens: tokens[0][0])
        if any(each.result()[-1][0] < last[0][0] for each in sent):
            raise RuntimeError(f"{count} requests did not run at once: a small cache, or a stall")
        steps.append((last[55][0] - last[10][0]) / 45)
    return {"crowd_step_ms": steps}


def crowd(engine, url):
    return crowds(engine, url, [10])


def routing(engine, url):
    """The same steps again, untimed: their rows, their distinct experts, and whether all is finite.

    It takes one request at each tier, and then the crowds.
    """
    works = [partial(stream, url, length, OUTPUT_TOKENS) for length in TIERS]
    counts = [each for each in CROWDS if each <= engine.most_requests and not engine.drafts]
    works += [partial(crowds, engine, url, [count]) for count in counts]
    found = collections.defaultdict(list)
    for steps in map(engine.steps, works):
        found["rows"].append(most := max(rows for rows, _, _ in steps))
        found["experts"].append(statistics.mean(each for rows, _, each in steps if rows == most))
        found["share_finite"].append(statistics.mean(finite for _, finite, _ in steps))
    return found


def profile(engine, url):
    def during(output_tokens):
        tokens = []
        kernels = engine.kernels(lambda: tokens.extend(stream(url, TIERS[-1], output_tokens)))
        return kernels, tokens[-1][1]

    prefill, _ = during(1)
    whole, steps = during(PROFILED_TOKENS)
    decode = time_by_kernel(whole[len(prefill) :], steps)
    prefill = time_by_kernel(prefill, 1)
    return {"prefill": prefill, "decode": decode, "step_busy_ms": [busy_ms(decode)]}


def crowd_profile(engine, url):
    """Steps from the middle of ten requests' answers. The sampler ends each."""
    kernels = engine.kernels(lambda: crowd(engine, url))
    ends = [at for at, kernel in enumerate(kernels) if "_gumbel_combine" in kernel["name"]]
    decode = time_by_kernel(kernels[ends[-45] : ends[-15]], 30)
    return {"crowd_decode": decode, "crowd_busy_ms": [busy_ms(decode)]}


def turns_profile(engine, url):
    """The card's own work for each brief prompt, and then for a turn."""
    history = words(TIERS[1] + TURNS * TURN)
    stream(url, history[: TIERS[1]], 1)
    sets = [[size] for size in BRIEF]
    sets.append([history[: TIERS[1] + TURN * (1 + turn)] for turn in range(TURNS)])
    profiles = [
        time_by_kernel(engine.kernels(lambda own=own: [stream(url, x, 1) for x in own]), len(own))
        for own in sets
    ]
    return {"turns": dict(enumerate(profiles)), "turns_busy_ms": [*map(busy_ms, profiles)]}


def busy_ms(by_kernel):
    """For the rest of a step, the card waits."""
    return sum(ms for ms, _ in by_kernel.values())


def time_by_kernel(kernels, steps):
    """Milliseconds and launches a step. Where kernels overlap, the one that ends first pays."""
    spent, calls, reached = collections.Counter(), collections.Counter(), 0
    for kernel in kernels:
        end, name = kernel["ts"] + kernel["dur"], kernel["name"][:60]
        name += f" {kernel['args']['grid'][0]}" if name.endswith("_product") else ""
        spent[name] += max(0, end - max(reached, kernel["ts"])) / 1000 / steps
        calls[name] += 1 / steps
        reached = max(reached, end)
    return {name: [round(ms, 3), round(calls[name], 1)] for name, ms in spent.most_common()}


TIMINGS = (tiers, longest, short, turns, ten, crowds, crowd)
PARTS = {part.__name__: part for part in (*TIMINGS, routing, profile, crowd_profile, turns_profile)}


def measure(engine, parts):
    """A part that fails costs only its own figures."""
    result = engine.facts()
    with running_proxy(engine.url) as proxy:
        result["first_ttft_ms"] = [ttft_ms(proxy.url, TIERS[0])]
        for part in parts:
            try:
                result |= PARTS[part](engine, proxy.url)
            except (RuntimeError, httpx.HTTPError) as error:
                result.setdefault("failed", {})[part] = str(error)
    return result


def describe(name, result):
    cells = [f"{name}: kernels {result['kernels']}; cache {result['cache_tokens']:,} tokens"]
    for figure, values in result.items():
        if isinstance(values, list):
            cells.append(f"{figure} {' / '.join(f'{value:,.2f}' for value in values)}")
    cells += [f"{part} failed: {why}" for part, why in result.get("failed", {}).items()]
    return "; ".join(cells)


def measure_in_turn(plan, arguments):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        shape = SHAPES[arguments.shape]
        shape = shape | {"num_hidden_layers": arguments.layers or shape["num_hidden_layers"]}
        write_checkpoint(model := Path(folder, "model"), shape, kind=arguments.checkpoint)
        flags = ["--quantization", "fp8"] if arguments.checkpoint == "fp8-tensor" else []
        flags += pair_flags(eight_bit=arguments.checkpoint != "bf16") if arguments.pairs else []
        engines = {}
        for name in sorted(plan, key=lambda name: name != "auto"):
            engines[name] = Engine(name, model, arguments.out.resolve(), more_flags=flags)
            stack.callback(engines[name].stop)
            if name == "auto":  # its trials are timed, so they need the card to themselves
                engines[name].wait_until_chosen()
        for engine in engines.values():
            engine.wait_until_compiled()
        while arguments.after and not arguments.after.exists():
            time.sleep(0.2)
        names, size = list(engines), 1 + arguments.pairs
        for first in range(0, len(names), size):
            together = {name: engines[name] for name in names[first : first + size]}
            with ThreadPoolExecutor() as pool:
                starts = {name: pool.submit(engines[name].wait_until_ready) for name in together}
            for name, engine in together.items():
                try:
                    starts[name].result()
                    yield name, measure(engine, plan[name])
                except (RuntimeError, httpx.HTTPError) as error:
                    print(f"{name} failed: {error}", flush=True)
            for engine in together.values():
                engine.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    choices = f"Variants: {', '.join(VARIANTS)}. Parts: {', '.join(PARTS)}; by default the first."
    parser.add_argument("variants", nargs="*", metavar="VARIANT[:PART,...]", help=choices)
    parser.add_argument("--out", type=Path, default=Path("server-results"), help="logs and JSON")
    parser.add_argument("--after", type=Path, help="measure only once this file exists")
    parser.add_argument("--pairs", action="store_true", help="start two at a time")
    parser.add_argument("--checkpoint", choices=["bf16", *quantised.FORMATS], default="bf16")
    parser.add_argument("--shape", choices=SHAPES, default="27b")
    parser.add_argument("--layers", type=int, help="a few show what the host needs for a step")
    arguments = parser.parse_args()
    asked = (each.partition(":") for each in arguments.variants or ["ours", "flash"])
    plan = [(name, (parts or "tiers").split(",")) for name, _, parts in asked]
    if any(name not in VARIANTS or not {*parts} <= {*PARTS} for name, parts in plan):
        parser.error(choices)
    arguments.out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(2))
    results = {}
    for first in range(0, len(plan), SIDE_BY_SIDE):
        for name, result in measure_in_turn(dict(plan[first : first + SIDE_BY_SIDE]), arguments):
            results[name] = result
            print(describe(name, result), flush=True)
            (arguments.out / "server.json").write_text(json.dumps(results, indent=1))
    return int(len(results) < len(plan) or any("failed" in each for each in results.values()))


if __name__ == "__main__":
    sys.exit(main())
