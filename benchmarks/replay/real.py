"""Records conversations at real vLLM on the CPU, and replays them at fresh engines.

python -m benchmarks.replay.real FOLDER [--client anthropic] [--only same | slowed | ...]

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
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import anthropic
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
_SYSTEM = " ".join(_WORDS[:150])
_TOOL = {"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}
_CALL = "<tool_call>\n<function=find>\n</function>\n</tool_call><|im_end|>"
# The model is too small to call a tool, so a request with this limit has its tokens dictated.
_CALL_MAX_TOKENS = 97

_Ask = Callable[[str, list[dict[str, Any]], int, str], str]


@contextlib.contextmanager
def _engine(folder: Path, case: str) -> Iterator[str]:
    own = Path(tempfile.mkdtemp(prefix="engine-", dir=folder))
    tokenizer = parser_flags(own)[:2]
    template = json.loads((model_folder() / "tokenizer_config.json").read_text())["chat_template"]
    flags = [*tokenizer, "--chat-template", template, "--enable-prompt-tokens-details"]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "qwen3_coder"]
    script = Tokenizer.from_file(f"{tokenizer[1]}/tokenizer.json").encode(_CALL).ids
    env = {f"SCRIPT_FOR_{_CALL_MAX_TOKENS}": ",".join(map(str, script))}
    with running_engine(own, *flags, *_CASES[case], env=env, names=(ALIAS,)) as engine:
        post(engine.url, "/v1/completions", {"model": ALIAS, "prompt": "Warm " * 200})
        yield engine.url


def _ask_chat(url: str, messages: list[dict[str, Any]], max_tokens: int, session: str) -> str:
    body = {"model": ALIAS, "messages": [{"role": "system", "content": _SYSTEM}, *messages]}
    limits = {"stream": True, "temperature": 0, "tools": [_TOOL], "max_tokens": max_tokens}
    response = post(url, CHAT, body | limits, x_session_id=session).raise_for_status()
    deltas = [choice["delta"] for event in events_of(response) for choice in event["choices"]]
    return "".join(delta.get("content") or "" for delta in deltas)


def _ask_anthropic(url: str, messages: list[dict[str, Any]], max_tokens: int, session: str) -> str:
    asked: dict[str, Any] = {
        "model": ALIAS,
        "system": _SYSTEM,
        "messages": messages,
        "max_tokens": max_tokens,
        "tools": [{"name": "find", "input_schema": {"type": "object"}}],
        "extra_body": {"temperature": 0},
        "extra_headers": {"x-session-id": session},
    }
    with (
        anthropic.Anthropic(base_url=url, api_key="none", max_retries=0) as client,
        client.messages.stream(**asked) as stream,
    ):
        return "".join(stream.text_stream)


_CLIENTS: dict[str, _Ask] = {"chat": _ask_chat, "anthropic": _ask_anthropic}


def _talk(url: str, number: int, *, ask: _Ask) -> None:
    chance = random.Random(number)
    messages: list[dict[str, Any]] = []
    for turn in range(_TURNS):
        start = chance.randrange(200, len(_WORDS) - 80)
        quoted = " ".join(_WORDS[start : start + chance.randrange(50, 70)])
        messages.append({"role": "user", "content": f"{number}. Explain: {quoted}"})
        answer = ask(url, messages, _CALL_MAX_TOKENS if turn % 3 == 1 else 12, f"user-{number}")
        messages.append({"role": "assistant", "content": answer})
        time.sleep(chance.uniform(0.05, 0.5))


def _record(folder: Path, ask: _Ask) -> None:
    def flags(mode: str) -> tuple[object, ...]:
        return ("--trace-dir", folder / mode, "--capture", mode)

    with (
        _engine(folder, "same") as url,
        running_proxy(url, *flags("shape"), env=SECRET) as inner,
        running_proxy(inner.url, *flags("full"), env=SECRET) as outer,
        ThreadPoolExecutor(_USERS) as users,
    ):
        list(users.map(lambda n: _talk(outer.url, n, ask=ask), range(_SESSIONS)))


def _everytoken(*arguments: object) -> dict[str, Any]:
    command = [sys.executable, "-m", "everytoken", *map(str, arguments), "--json"]
    found: dict[str, Any] = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    return found


def _judge(folder: Path, mode: str, url: str, *, case: str) -> bool:
    out = Path(tempfile.mkdtemp(prefix=f"{mode}-{case}-", dir=folder))
    summary = _everytoken("replay", folder / mode, url, "--out", out)
    fidelity = summary["fidelity"]
    verdict = _everytoken("compare", folder / mode, out)
    changes = {
        name: (fidelity[name]["replayed"] or 0) / fidelity[name]["recorded"] - 1
        for name in ("ttft_p50_s", "cached_tokens")
        if fidelity[name]["recorded"]  # vLLM 0.18.1 counts no hits on /v1/messages
    }
    figures = ", ".join(f"{name} {change:+.1%}" for name, change in changes.items())
    print(f"{mode}, {case}: {verdict['verdict']}; {figures}")
    print("".join(f"  {reason}\n" for reason in verdict["reasons"]), end="", flush=True)
    if case != "same":
        return bool(verdict["verdict"] == "fail")
    if verdict["verdict"] == "unknown" and mode == "shape" and summary["unlike"]:
        return True
    return bool(verdict["verdict"] == "pass") and max(map(abs, changes.values())) <= 0.10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="A recording that is there is used again.")
    parser.add_argument("--only", choices=_CASES, action="append")
    parser.add_argument("--client", choices=_CLIENTS, default="chat")
    asked = parser.parse_args()
    folder, results = asked.folder.absolute(), []
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "full").exists():
        _record(folder, _CLIENTS[asked.client])
    for case in asked.only or _CASES:
        for mode in ("full",) if case == "broken" else _MODES:
            with _engine(folder, case) as url:
                results.append(_judge(folder, mode, url, case=case))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
