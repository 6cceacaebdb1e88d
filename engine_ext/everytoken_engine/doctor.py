"""The engine's half of `everytoken doctor`, which runs it in a process of its own.

Usage: python -m everytoken_engine.doctor RESULT_FILE saved|fresh
"""

import os
import sys
from functools import partial
from pathlib import Path

import msgspec
import torch

from everytoken_engine import compat
from everytoken_engine.settings import read_request, read_versions_to_try
from everytoken_engine.tuning import store


def _try_now() -> store.SavedChoice:
    if obstacle := compat.version_obstacle(allowed=read_versions_to_try(os.environ)):
        sys.exit(obstacle)
    from everytoken_engine.compat import peers
    from everytoken_engine.models.shapes import qwen_27b
    from everytoken_engine.operations import choose
    from everytoken_engine.tuning.trial import run_trial

    request = read_request({**os.environ, "EVERYTOKEN_KERNELS": "auto,-replays"})  # no server
    shapes = qwen_27b(
        stock_attention=peers.default_backend(head=256),
        order=compat.part().cache_order,
        int8_cache=request.int8_cache,
    )
    with torch.inference_mode():
        run = partial(run_trial, timed=True, device="cuda")
        choice = choose(shapes, request, ruled_out={}, run=run)
    return store.SavedChoice(
        machine=store.machine(),
        model="Qwen3.5-27B's shapes, tried now",
        request=str(request),
        results=choice.results,
    )


def main(result_file: str, source: str) -> None:
    try:
        read_request(os.environ)
    except ValueError as error:
        sys.exit(str(error))
    choices = store.saved_choices() if source == "saved" else []
    if not choices and torch.cuda.is_available():
        choices = [_try_now()]
    report = {"machine": store.machine(), "folder": str(store.folder()), "choices": choices}
    Path(result_file).write_bytes(msgspec.json.encode(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
