"""Fuzz the parsers with Atheris (pip install atheris). Each kind of failure is saved once.

To make a test of what it saves, give those bytes to `targets.check`.
"""

import argparse
import hashlib
import os
import re
import sys
import time
import traceback
from pathlib import Path

import atheris

_WORDS = """
    "choices": "delta": "message": "index": "content": "text": "reasoning": "tool_calls": "usage":
    "token_ids": "prompt_token_ids": "response_token_ids": "completion_token_ids": "matched_stop":
    "multimodal_content": "finish_reason": "logprobs": "prompt_tokens": "completion_tokens": "n":
    "timings": "metrics": "queue_time_ms": "system_fingerprint": "fp_ollama" "error": "model":
    "stream": "stream_options": "include_usage": "continuous_usage_stats": "return_token_ids":
    "prompt": "user": "metadata": null true false NaN -1 1e999 [] {} \\ud800 \\u005f data: [DONE]
"""


def _write_corpus(folder: Path, seeds: list[bytes]) -> None:
    (folder / "corpus").mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (folder / "corpus" / f"seed-{number}").write_bytes(seed)
    escaped = (re.sub(r'(["\\])', r"\\\1", word) for word in _WORDS.split())
    (folder / "words").write_text("".join(f'"{word}"\n' for word in escaped))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fuzz", description=__doc__)
    parser.add_argument("folder", type=Path, help="for the corpus, and for what fails")
    parser.add_argument("--seconds", type=float, default=3600, help="default: 3600")
    options = parser.parse_args()
    with atheris.instrument_imports(include=["everytoken"]):
        from benchmarks.fuzz import targets
    _write_corpus(options.folder, list(targets.seeds()))
    started_s, inputs, kinds = time.monotonic(), 0, set()

    def run(data: bytes) -> None:
        nonlocal inputs
        inputs += 1
        try:
            targets.check(data)
        except Exception as error:
            last = traceback.extract_tb(error.__traceback__)[-1]
            if (kind := f"{last.name}-{last.lineno}-{type(error).__name__}") not in kinds:
                kinds.add(kind)
                (options.folder / f"{kind}-{hashlib.sha1(data).hexdigest()[:8]}").write_bytes(data)
                traceback.print_exc()
        if (wall_s := time.monotonic() - started_s) > options.seconds:
            spent = f"{wall_s:.0f} s, with {time.process_time():.0f} s of CPU"
            print(f"{inputs:,} inputs in {spent}: {len(kinds)} kinds of failure", flush=True)
            os._exit(bool(kinds))  # libFuzzer never returns

    flags = [str(options.folder / "corpus"), f"-dict={options.folder / 'words'}", "-max_len=6000"]
    atheris.Setup([sys.argv[0], *flags], run)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
