"""What the benchmark measures. Each part yields its rows as it goes."""

import asyncio
import collections
import itertools
import json
import random
import statistics
import time
from dataclasses import dataclass

import numpy as np

from benchmarks.pacing.rig import WEIGHTS, Answer, random_prompt

_TRACE_BLOCK = 512  # tokens under one of Mooncake's hashes
_SLO_GAPS = (1.5, 5)  # the limit on the P99 of a request's gaps: strict, and lax
_LOAD = 0.9  # of what the engine does unpaced, when it is given everything at once


@dataclass(frozen=True)
class Sizes:
    max_gap_s: float
    long: tuple[int, ...]
    short: int
    shorts: int  # behind each length of long prompt
    stream_tokens: int
    caps: tuple[int, ...]  # values of --long-prefill-token-threshold; the first is in the table
    shrink: int  # of a trace's prompts and answers
    requests: int  # of a trace
    slo_ttft_s: float


CARD = Sizes(0.06, (21_562, 96_000), 200, 9, 30_000, (480, 1024, 2048), 1, 20, 10.0)
CPU = Sizes(0.5, (1500,), 24, 3, 3000, (128, 64, 256), 32, 24, 20.0)


def _ms(seconds):
    return round(1e3 * float(seconds), 1)


def _gaps(rig, streams, spans):
    """As clients saw them, and between the engine's results. The API server lies between."""
    seen = [gap for span in spans for stream in streams for gap in stream.gaps_s(*span)]
    ends = [step["ended"] for step in rig.steps(spans[0][0] - 5)]
    between = [b - a for a, b in itertools.pairwise(ends) for s, u in spans if b > s and a < u]
    return {
        "gap_p50_ms": _ms(np.median(seen)),
        "gap_p99_ms": _ms(np.percentile(seen, 99)),
        "gap_max_ms": _ms(max(seen)),
        "engine_gap_p99_ms": _ms(np.percentile(between, 99)),
    }


async def _alone_s(rig, tokens):
    return (await rig.send(random_prompt(tokens))).ttft_s


async def _behind_a_long_prompt(rig, sizes, tokens, *, rounds, alone_s):
    """Four streams are open. Short prompts come from 0.3 s behind the long one, spread over it."""
    shorts, longs, each = [], [], sizes.shorts // rounds if tokens != sizes.long[0] else 1
    async with rig.open_streams(output=sizes.stream_tokens) as streams:
        for _ in range(rounds):
            delays_s = [0.3 + 0.8 * alone_s * at / each for at in range(each)]
            behind = [rig.send(random_prompt(sizes.short), 4, after_s=at) for at in delays_s]
            longs.append(await rig.send(random_prompt(tokens)))
            shorts += await asyncio.gather(*behind)
        await asyncio.sleep(0.1)
    spans = [(answer.sent, answer.times[0]) for answer in longs]
    return _gaps(rig, streams, spans) | {
        "short_ttft_ms": _ms(statistics.median(answer.ttft_s for answer in shorts)),
        "long_over_alone": round(statistics.median(each.ttft_s for each in longs) / alone_s, 2),
    }


async def warm_up(rig, sizes):
    """The engine compiles its last kernels, and the pacer meets its first prompt beside streams."""
    await rig.switch(is_paced=True)
    await _alone_s(rig, sizes.long[0] // 2)
    alone_s = await _alone_s(rig, sizes.long[0])
    row = await _behind_a_long_prompt(rig, sizes, sizes.long[0], rounds=1, alone_s=alone_s)
    yield f"paced, its first {sizes.long[0]}", row


async def table(rig, sizes):
    for tokens in sizes.long:
        is_first = tokens == sizes.long[0]
        await rig.switch()
        alone_s = await _alone_s(rig, tokens)
        await rig.switch(is_paced=True)
        row = {"alone_ms": _ms(alone_s)}
        if is_first:
            row["alone_paced_ms"] = _ms(await _alone_s(rig, tokens))
        rounds = sizes.shorts if is_first else 1
        row |= await _behind_a_long_prompt(rig, sizes, tokens, rounds=rounds, alone_s=alone_s)
        yield f"paced, {tokens}", row


async def unpaced(rig, sizes):
    for tokens in sizes.long:
        await rig.switch()
        alone_s = await _alone_s(rig, tokens)
        for name, cap in (("unpaced", 0), (f"cap {sizes.caps[0]}", sizes.caps[0])):
            await rig.switch(cap=cap)
            row = await _behind_a_long_prompt(rig, sizes, tokens, rounds=1, alone_s=alone_s)
            yield f"{name}, {tokens}", row


async def scored(rig, sizes):
    """Each token of a prompt that asks for its logprobs also goes through the head."""
    await rig.switch(is_paced=True)
    async with rig.open_streams(output=sizes.stream_tokens) as streams:
        for name in ("first", "second"):
            answer = await rig.send(random_prompt(sizes.long[0] // 2), prompt_logprobs=0)
            yield f"{name} with logprobs", _gaps(rig, streams, [(answer.sent, answer.times[0])])


async def weights(rig, sizes):
    """Eight long prompts at once, four of each tenant. It ends when one tenant has no more."""
    await rig.switch(is_paced=True)
    async with rig.open_streams(output=sizes.stream_tokens) as streams:
        prompts = [(name, random_prompt(sizes.long[0])) for _ in range(4) for name in WEIGHTS]
        sent = [(name, rig.send(prompt, tenant=name)) for name, prompt in prompts]
        began = time.monotonic()
        tenants = [asyncio.gather(*(t for n, t in sent if n == name)) for name in WEIGHTS]
        done, rest = await asyncio.wait(tenants, return_when=asyncio.FIRST_COMPLETED)
        ended = max(answer.times[0] for answer in done.pop().result())
        for tenant in rest:
            tenant.cancel()
        await asyncio.gather(*rest, return_exceptions=True)
    read = collections.Counter()
    for step in rig.steps(began):
        for request, _, tokens in step["reads"] if step["ended"] <= ended else ():
            read[next((name for name in WEIGHTS if name in request), None)] += tokens
    ratio = round(read["heavy"] / max(1, read["light"]), 2)
    yield "weights 1 and 3", _gaps(rig, streams, [(began, ended)]) | {"tokens_ratio": ratio}


def _send_trace(rig, sizes, trace, *, span_s):
    """Its clock ticks only every 3 s, so the requests come in its order, at seeded random times."""
    salt, block, dice = random.random(), _TRACE_BLOCK // sizes.shrink, random.Random(0)
    sent = []
    for row, share in zip(trace, sorted(dice.random() for _ in trace), strict=True):
        blocks = (random_prompt(block, f"{salt} {each}") for each in row["hash_ids"])
        prompt = [*itertools.chain(*blocks)][: max(1, row["input_length"] // sizes.shrink)]
        output = max(2, round(row["output_length"] / sizes.shrink**0.5))
        answer = Answer()
        task = rig.send(prompt, output, after_s=span_s * share, answer=answer)
        sent.append((task, answer, len(prompt) + output))
    return sent


async def _least_span_s(rig, sizes, trace):
    """Given all the requests at once, how long the engine takes to begin every answer."""
    tasks, answers, _ = zip(*_send_trace(rig, sizes, trace, span_s=0), strict=True)
    began = time.monotonic()
    while not all(each.times or task.done() for task, each in zip(tasks, answers, strict=True)):
        await asyncio.sleep(0.05)
    took_s = time.monotonic() - began
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    return took_s


async def _replay(rig, sizes, trace, *, span_s):
    sent, began = _send_trace(rig, sizes, trace, span_s=span_s), time.monotonic()
    answers = await asyncio.gather(*(task for task, *_ in sent))
    took_s = time.monotonic() - began
    timely = [each for each in answers if each.ttft_s <= sizes.slo_ttft_s]
    gaps_s = [np.percentile(each.gaps_s() or [0], 99) for each in timely]
    good = [sum(gap <= times * sizes.max_gap_s for gap in gaps_s) for times in _SLO_GAPS]
    return {
        "seconds": round(took_s, 1),
        "tokens_s": round(sum(tokens for *_, tokens in sent) / took_s),
        "timely": len(timely),
        "goodput_s": round(good[0] / took_s, 3),
        "lax_goodput_s": round(good[1] / took_s, 3),
        "ttft_p50_ms": _ms(statistics.median(each.ttft_s for each in answers)),
        "gap_p99_ms": _ms(np.percentile([gap for each in answers for gap in each.gaps_s()], 99)),
    }


async def goodput(rig, sizes, path, span_s=None):
    """Unpaced and under each cap, which finds the span of the arrivals. Given that, paced."""
    rows = map(json.loads, path.read_text().splitlines())
    fitting = (row for row in rows if row["input_length"] <= 100_000)
    trace = list(itertools.islice(fitting, sizes.requests))
    variants = {"paced": {"is_paced": True}}
    if span_s is None:
        await rig.switch()
        span_s = await _least_span_s(rig, sizes, trace) / _LOAD
        yield "trace", {"span_s": round(span_s, 1)}
        variants = {"unpaced": {}} | {f"cap {cap}": {"cap": cap} for cap in sizes.caps}
    for name, setting in variants.items():
        await rig.switch(**setting)
        yield f"trace, {name}", await _replay(rig, sizes, trace, span_s=span_s)
