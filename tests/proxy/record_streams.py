"""Records the installed vLLM's answers to the requests that vLLM 0.35.0 was recorded with.

They are kept only if they differ from that version's. Those of 0.36.0 do not.

Usage: python -m tests.proxy.record_streams
"""

import importlib.metadata
import re
import tempfile
from pathlib import Path

import httpx

from tests.proxy.recordings import ALL, FOLDER, steady
from tests.support.real_engine import ALIAS, parser_flags, running_engine

KNOWN = "vllm-0.35.0"


def answers_to(recordings, *, with_parsers):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flags = [*parser_flags(folder), "--tool-call-parser", "hermes"] if with_parsers else []
        with (
            running_engine(folder, *flags, names=[ALIAS]) as engine,
            httpx.Client(base_url=engine.url, timeout=600, trust_env=False) as client,
        ):
            client.headers["content-type"] = "application/json"
            return {
                each: client.post(each.path, content=each.request).raise_for_status().content
                for each in recordings
            }


def spelling(answer):
    return re.sub(rb'"(system_fingerprint|item_id|model)":"[^"]*"', b"", steady(answer))


def main():
    cases, answers = [each for each in ALL if each.name.startswith(f"{KNOWN}/")], {}
    for with_parsers in (False, True):
        chosen = [each for each in cases if ("/hermes" in each.name) == with_parsers]
        answers |= answers_to(chosen, with_parsers=with_parsers)
    if all(spelling(answer) == spelling(each.response) for each, answer in answers.items()):
        return print(f"They are those of {KNOWN}, so nothing was written.")
    target = FOLDER / f"vllm-{importlib.metadata.version('vllm')}"
    target.mkdir(exist_ok=True)
    for each, answer in answers.items():
        case = Path(each.name).name
        (target / f"{case}.request.json").write_bytes(each.request)
        (target / f"{case}.response.sse").write_bytes(answer)
    return print(f"They differ from those of {KNOWN}, and are in {target}.")


if __name__ == "__main__":
    main()
