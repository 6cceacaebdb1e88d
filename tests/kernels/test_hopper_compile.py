"""What the interpreter cannot run, in Gluon or PTX, compiles for a Hopper and fits on one."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SHARED_BYTES = 227 * 1024
SPILLED_BYTES = 16  # Triton 3.6 spills two words of prefill attention
GLUON = {"prefill_attention_hopper", "copied_product", "hopper_gdn_verify", "sliced_experts"}
GLUON |= {"hopper_decode_attention"}


@pytest.mark.both_vllms
@pytest.mark.timeout(600)
def test_the_first_candidates_are_the_gluon_kernels_and_compile():
    command = [sys.executable, "-m", "tests.kernels.offline", "sm90"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    compiled = [json.loads(line) for line in done.stdout.splitlines()]
    assert {each["kernel"] for each in compiled} >= GLUON
    assert [each for each in compiled if each["shared"] > SHARED_BYTES] == []
    assert [each for each in compiled if each["spilled"] > SPILLED_BYTES] == []
