"""`doctor` shows the kernel choices that releases saved, and takes the plugin's variables."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.promises.interface import json_facts

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs vLLM"),
]
# Each was saved by its release's plugin, for a small model in Triton's interpreter.
SAVED = sorted(Path(__file__).parent.glob("releases/*/cache/everytoken/choice-*.json"))
VARIABLES = {
    "EVERYTOKEN_KERNELS": "auto,all,prefill_attention,decode_attention,gdn_prefill,linear,-fusions",
    "EVERYTOKEN_KV_CACHE": "int8",
    "EVERYTOKEN_PREFILL": "fp8",
}


def test_doctor_shows_every_saved_choice_whole(tmp_path):
    from everytoken_engine.tuning.store import machine

    (tmp_path / "everytoken").mkdir()
    choices = []
    for file in SAVED:
        choice = json.loads(file.read_text())
        # As if this machine had saved it. The digest of the kernels stays that release's.
        choice["machine"] |= {key: value for key, value in machine().items() if key != "kernels"}
        (tmp_path / "everytoken" / file.name).write_text(json.dumps(choice))
        choices.append(choice)
    done = subprocess.run(
        [sys.executable, "-m", "everytoken", "doctor", "--json"],
        env={**os.environ, **VARIABLES, "VLLM_CACHE_ROOT": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report.keys() >= {"schema", "everytoken", "machine", "folder", "choices"}
    assert len(report["choices"]) == len(choices) > 0
    for saved, shown in zip(choices, report["choices"], strict=True):
        assert json_facts("", shown) >= json_facts("", saved)
        assert [each["settings"] for each in shown["results"]] == [
            each["settings"] for each in saved["results"]
        ]
