"""Records the installed vLLM's answers to the requests that vLLM 0.35.0 was recorded with.

Usage: python -m tests.proxy.record_streams
"""

import importlib.metadata
import tempfile
from pathlib import Path

import httpx

from tests.proxy.recordings import ALL, FOLDER
from tests.support.real_engine import ALIAS, parser_flags, running_engine


def record(recordings, target, *, with_parsers):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flags = [*parser_flags(folder), "--tool-call-parser", "hermes"] if with_parsers else []
        with running_engine(folder, *flags, names=[ALIAS]) as engine:
            for each in recordings:
                reply = httpx.post(
                    engine.url + each.path,
                    content=each.request,
                    headers={"content-type": "application/json"},
                    timeout=600,
                    trust_env=False,
                )
                case = Path(each.name).name
                (target / f"{case}.request.json").write_bytes(each.request)
                (target / f"{case}.response.sse").write_bytes(reply.raise_for_status().content)


def main():
    target = FOLDER / f"vllm-{importlib.metadata.version('vllm')}"
    target.mkdir(exist_ok=True)
    cases = [each for each in ALL if each.name.startswith("vllm-0.35.0/")]
    for with_parsers in (False, True):
        chosen = [each for each in cases if ("/hermes" in each.name) == with_parsers]
        record(chosen, target, with_parsers=with_parsers)


if __name__ == "__main__":
    main()
