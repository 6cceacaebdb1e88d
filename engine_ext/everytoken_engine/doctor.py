"""The engine's half of `everytoken doctor`, which runs it in a process of its own.

Usage: python -m everytoken_engine.doctor RESULT_FILE saved|fresh
"""

import os
import sys
from pathlib import Path

import msgspec
import torch

from everytoken_engine import choice
from everytoken_engine.settings import read_request
from everytoken_engine.survey import qwen_27b


def _stock_attention() -> str:
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.v1.attention.selector import get_attn_backend

    with set_current_vllm_config(VllmConfig()):
        return str(get_attn_backend(256, torch.bfloat16, "auto").get_name())


def main(result_file: str, source: str) -> None:
    here, choices = choice.machine(), []
    try:
        read_request(os.environ)
    except ValueError as error:
        sys.exit(str(error))
    if source == "saved":
        paths = sorted(choice.folder().glob("choice-*.json"), key=os.path.getmtime)
        choices = [each for each in map(choice.load, paths) if each and each.machine == here]
    if not choices and torch.cuda.is_available():
        request = read_request({**os.environ, "EVERYTOKEN_KERNELS": "auto"})
        results = choice.run_trials(qwen_27b(_stock_attention()), request, "cuda")
        choices = [choice.Choice(here, "Qwen3.5-27B's shapes, tried now", str(request), results)]
    report = {"machine": here, "folder": str(choice.folder()), "choices": choices}
    Path(result_file).write_bytes(msgspec.json.encode(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
