"""Builds traces and `vllm bench serve` results with known figures."""

import json

import numpy as np

PROMPT_TOKENS = {"4-8K": 6000, "8-16K": 13_000, "16-32K": 21_000}


def trace(number, *, prompt_tokens=6000, ttft_s=1.0, tpot_s=0.1, tokens=11, ids=None, **more):
    """A completed request, as the proxy writes it. By default none overlaps another."""
    times_us = [round((ttft_s + index * tpot_s) * 1e6) for index in range(tokens)]
    choice = {
        "index": 0,
        "output_tokens": tokens,
        "finish_reason": "stop",
        "tpot_s": tpot_s if tokens > 1 else None,
        "chunk_at_us": times_us,
        "chunk_tokens": [1] * tokens,
        "chunk_kinds": "c" * tokens,
        "token_ids": ids or list(range(tokens)),
    }
    return {
        "schema": 1,
        "id": f"request-{number}",
        "started_at": 1.7e9 + number * 1000,
        "endpoint": "/v1/chat/completions",
        "model": "m",
        "stream": True,
        "outcome": "ok",
        "status": 200,
        "duration_s": times_us[-1] / 1e6,
        "ttft_s": ttft_s,
        "first_answer_s": ttft_s,
        "prompt_tokens": prompt_tokens,
        "output_tokens": tokens,
        "count_source": "ids",
        "ids_complete": True,
        "prompt_hash": f"{number:032x}",
        "choices": [choice],
        **more,
    }


def failure(number, **more):
    """A request that the engine refused, so that its prompt's length is unknown."""
    nothing = {"ttft_s": None, "first_answer_s": None, "output_tokens": 0, "choices": []}
    ending = {"outcome": "engine_error", "status": 503, "duration_s": 0.01}
    return {**trace(number, prompt_tokens=None), **nothing, **ending, **more}


def tiered(count=10, changes=None, **settings):
    """`count` requests in each tier of the contest. `changes` has one tier's own settings."""
    return [
        trace(
            position * count + index,
            **{"prompt_tokens": size, **settings, **(changes or {}).get(name, {})},
        )
        for position, (name, size) in enumerate(PROMPT_TOKENS.items())
        for index in range(count)
    ]


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def bench(size, *, count=10, ttft_s=1.0, tpot_s=0.1, failed=0, detailed=True, **more):
    """A result at concurrency 1, with 11 tokens an answer. The last `failed` requests fail."""
    completed = count - failed
    lengths = [size + index for index in range(count)]
    ttfts_s = [ttft_s * (1 + index / 1000) for index in range(completed)]
    duration_s = sum(ttfts_s) + completed * 10 * tpot_s + failed
    summary = {
        "date": "20260101-000000",
        "endpoint_type": "openai-chat",
        "model_id": "m",
        "num_prompts": count,
        "request_rate": "inf",
        "max_concurrency": 1,
        "duration": duration_s,
        "completed": completed,
        "failed": failed,
        "total_input_tokens": sum(lengths[:completed]),
        "total_output_tokens": 11 * completed,
        "output_throughput": 11 * completed / duration_s,
        "median_ttft_ms": 1000 * np.median(ttfts_s or [0]),
        "p99_ttft_ms": 1000 * np.percentile(ttfts_s or [0], 99),
        "median_tpot_ms": 1000 * tpot_s * bool(completed),
        "p99_tpot_ms": 1000 * tpot_s * bool(completed),
    }
    details = {
        "input_lens": lengths,
        "output_lens": [11] * completed + [0] * failed,
        "ttfts": ttfts_s + [0.0] * failed,
        "itls": [[tpot_s] * 10] * completed + [[]] * failed,
        "start_times": [100.0 * index for index in range(count)],
        "generated_texts": ["the same answer"] * completed + [""] * failed,
        "errors": [""] * completed + ["Service Unavailable"] * failed,
    }
    return {**summary, **(details if detailed else {}), **more}


def write_bench(folder, changes=None, **settings):
    for name, size in PROMPT_TOKENS.items():
        result = bench(size, **{**settings, **(changes or {}).get(name, {})})
        write(folder / f"{name}.json", [result])
    return folder


def write_tokenizer(folder):
    """A tokenizer.json in which id 7 is the word `w7`."""
    vocabulary = {f"w{number}": number for number in range(1000)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"}
    return write(folder / "tokenizer.json", [{"version": "1.0", "model": model}])


def words(seed, count=30):
    """Token ids with the frequencies of language: a few common ones, and many rare."""
    return (np.random.default_rng(seed).zipf(1.3, count) % 50_000).tolist()


def noise(seed, count=30):
    return np.random.default_rng(seed).integers(50_000, size=count).tolist()


def traffic(
    count=120, *, seed=0, slowdown=1.0, gap_s=None, first=0, each=lambda number: {}, **more
):
    """Short prompts with answers of their own, one at a time, or one every `gap_s`.

    `each` gives a request's own settings, among them `finish` and `kinds`.
    """
    random, rows, now_s = np.random.default_rng(seed), [], 1.7e9
    for number in range(first, first + count):
        ttft_s, tpot_s = ((0.2, 0.02) * random.lognormal(0, 0.05, 2) * slowdown).tolist()
        settings = {"prompt_tokens": 100, "ttft_s": ttft_s, "tpot_s": tpot_s, "started_at": now_s}
        settings |= {"ids": words(number), **more, **each(number)}
        finish, kinds = settings.pop("finish", "stop"), settings.pop("kinds", "c")
        if settings.get("outcome", "ok") == "ok":
            row = trace(number, tokens=len(settings["ids"]), **settings)
            row["choices"][0] |= {
                "finish_reason": finish,
                "chunk_kinds": kinds * row["output_tokens"],
            }
        else:
            kept = settings.keys() - {"ids", "ttft_s", "tpot_s", "prompt_tokens"}
            row = failure(number, **{key: settings[key] for key in kept})
        if not row["stream"] and row["choices"]:
            row |= {"ttft_s": None, "first_answer_s": None}
            row["choices"][0] |= {
                "tpot_s": None,
                "chunk_at_us": [],
                "chunk_tokens": [],
                "chunk_kinds": "",
            }
        now_s += gap_s or row["duration_s"] + 0.001
        rows.append(row)
    return rows
