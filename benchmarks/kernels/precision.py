"""What each precision setting costs on real weights: SmolLM2 on the CPU engine.

The text is the start of three chapters of Python's language reference, which ships with Python.

Usage: python -m benchmarks.kernels.precision [--dtype bfloat16] [--tokens 3000]
"""

import argparse
import math
import statistics
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import httpx

from tests.support.real_engine import running_engine

CHAPTERS = ("specialnames", "compound", "types")
SETTINGS = {
    "Neither": {},
    "INT8 cache": {"EVERYTOKEN_KV_CACHE": "int8"},
    "INT8 prefill": {"EVERYTOKEN_PREFILL": "int8"},
    "Both in INT8": {"EVERYTOKEN_KV_CACHE": "int8", "EVERYTOKEN_PREFILL": "int8"},
    "FP8 prefill": {"EVERYTOKEN_PREFILL": "fp8"},
}


def read(engine, chapter, tokens):
    """For each token but the first: its logprob, and the model's own first choice."""
    with httpx.Client(base_url=engine.url, timeout=900, trust_env=False) as client:
        text = " ".join(topics[chapter].split())
        prompt = client.post("/tokenize", json={"prompt": text}).json()["tokens"][:tokens]
        body = {"prompt": prompt, "max_tokens": 1, "prompt_logprobs": 1}
        reply = client.post("/v1/completions", json=body).raise_for_status().json()
    return [
        (options[str(token)]["logprob"], min(options, key=lambda each: options[each]["rank"]))
        for token, options in zip(prompt, reply["choices"][0]["prompt_logprobs"], strict=True)
        if options
    ]


def perplexity(reading):
    return math.exp(-statistics.fmean(logprob for logprob, _ in reading))


def agreement(reading, baseline):
    return statistics.fmean(a[1] == b[1] for a, b in zip(reading, baseline, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--tokens", type=int, default=3000, help="of each chapter")
    arguments = parser.parse_args()
    # A chapter is one step, so that no short last chunk escapes 8 bits.
    flags = ["--dtype", arguments.dtype, "--max-num-batched-tokens", str(arguments.tokens)]
    baseline = None
    print("| Setting | Perplexity | Change | Same first choice |")
    for name, variables in SETTINGS.items():
        with (
            tempfile.TemporaryDirectory() as folder,
            running_engine(Path(folder), *flags, env=variables) as engine,
        ):
            reading = [pair for each in CHAPTERS for pair in read(engine, each, arguments.tokens)]
        baseline = baseline or reading
        change = perplexity(reading) / perplexity(baseline) - 1
        same = agreement(reading, baseline)
        print(f"| {name} | {perplexity(reading):.3f} | {change:+.2%} | {same:.1%} |", flush=True)


if __name__ == "__main__":
    main()
