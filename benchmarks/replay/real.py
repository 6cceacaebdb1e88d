"""Records conversations at real vLLM on the CPU, and replays them at fresh engines.

python -m benchmarks.replay.real FOLDER [--only same | slowed | uncached | broken]

One recording serves both modes: a proxy with `--capture full` stands before one with `shape`.
"""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from tests.replay.recordings import CHAT, SECRET, events_of, post
from tests.support.proxy import running_proxy
from tests.support.real_engine import ALIAS, model_folder, parser_flags, running_engine

_SESSIONS, _TURNS, _USERS = 8, 5, 2
_MODES = ("shape", "full")
_CASES = {
    "same": [],
    "slowed": ["--max-num-batched-tokens", "8", "--max-num-seqs", "8"],
    "uncached": ["--no-enable-prefix-caching"],
    "broken": ["--tool-call-parser", "hermes"],
}
_WORDS = (Path(__file__).parents[2] / "LICENSE").read_text().split()
_TOOL = {"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}
_CALL = "<tool_call>\n<function=find>\n</function>\n</tool_call><|im_end|>"


@contextlib.contextmanager
def _engine(folder: Path, case: str) -> Iterator[str]:
    own = Path(tempfile.mkdtemp(prefix="engine-", dir=folder))
    tokenizer = parser_flags(own)[:2]
    template = json.loads((model_folder() / "tokenizer_config.json").read_text())["chat_template"]
    flags = [*tokenizer, "--chat-template", template, "--enable-prompt-tokens-details"]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "qwen3_coder"]
    with running_engine(own, *flags, *_CASES[case], names=(ALIAS,)) as engine:
        post(engine.url, "/v1/completions", {"model": ALIAS, "prompt": "Warm " * 200})
        yield engine.url


def _talk(url: str, number: int, *, script: str) -> None:
    """The model is too small to call a tool, so a call's tokens are dictated."""
    chance = random.Random(number)
    messages: list[dict[str, Any]] = [{"role": "system", "content": " ".join(_WORDS[:150])}]
    for turn in range(_TURNS):
        start = chance.randrange(200, len(_WORDS) - 80)
        quoted = " ".join(_WORDS[start : start + chance.randrange(50, 70)])
        messages.append({"role": "user", "content": f"{number}. Explain: {quoted}"})
        body = {"model": ALIAS, "messages": messages, "stream": True, "temperature": 0}
        body |= {"tools": [_TOOL], "max_tokens": 12}
        if turn % 3 == 1:
            body |= {"vllm_xargs": {"script": script}, "max_tokens": 30}
        response = post(url, CHAT, body, x_session_id=f"user-{number}").raise_for_status()
        deltas = [choice["delta"] for event in events_of(response) for choice in event["choices"]]
        answer = "".join(delta.get("content") or "" for delta in deltas)
        messages.append({"role": "assistant", "content": answer})
        time.sleep(chance.uniform(0.05, 0.5))


def _record(folder: Path) -> None:
    def flags(mode: str) -> tuple[object, ...]:
        return ("--trace-dir", folder / mode, "--capture", mode)

    with (
        _engine(folder, "same") as url,
        running_proxy(url, *flags("shape"), env=SECRET) as inner,
        running_proxy(inner.url, *flags("full"), env=SECRET) as outer,
        ThreadPoolExecutor(_USERS) as users,
    ):
        tokenizer = Tokenizer.from_file(str(next(folder.glob("engine-*/*/tokenizer.json"))))
        script = ",".join(map(str, tokenizer.encode(_CALL).ids))
        list(users.map(lambda n: _talk(outer.url, n, script=script), range(_SESSIONS)))


def _everytoken(*arguments: object) -> dict[str, Any]:
    command = [sys.executable, "-m", "everytoken", *map(str, arguments), "--json"]
    found: dict[str, Any] = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    return found


def _judge(folder: Path, mode: str, url: str, *, case: str) -> bool:
    out = Path(tempfile.mkdtemp(prefix=f"{mode}-{case}-", dir=folder))
    fidelity = _everytoken("replay", folder / mode, url, "--out", out)["fidelity"]
    verdict = _everytoken("compare", folder / mode, out)
    ttft, cached = (
        (fidelity[name]["replayed"] or 0) / fidelity[name]["recorded"] - 1
        for name in ("ttft_p50_s", "cached_tokens")
    )
    print(f"{mode}, {case}: {verdict['verdict']}; TTFT P50 {ttft:+.1%}, cached {cached:+.1%}")
    print("".join(f"  {reason}\n" for reason in verdict["reasons"]), end="", flush=True)
    if case != "same":
        return bool(verdict["verdict"] == "fail")
    return bool(verdict["verdict"] == "pass") and max(abs(ttft), abs(cached)) <= 0.10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="A recording that is there is used again.")
    parser.add_argument("--only", choices=_CASES, action="append")
    asked = parser.parse_args()
    folder, results = asked.folder.absolute(), []
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "full").exists():
        _record(folder)
    for case in asked.only or _CASES:
        for mode in ("full",) if case == "broken" else _MODES:
            with _engine(folder, case) as url:
                results.append(_judge(folder, mode, url, case=case))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
