"""Every kernel compiles with the DCU's Triton for its nearest public target, and fits in 64 KB."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import everytoken_kernels

pytestmark = pytest.mark.slow

TRITON = "3.4.0"
SHARED_BYTES = 64 * 1024
HOPPER_ONLY = {"_expand_cache"}


@pytest.fixture(scope="module")
def environment():
    linkers = (shutil.which(name) for name in ("ld.lld-16", "ld.lld"))
    linker = os.environ.get("TRITON_HIP_LLD_PATH") or next(filter(None, linkers), None)
    if not linker:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs a linker: apt install lld-16")
    site = Path.home() / ".cache" / "everytoken-tests" / f"triton-{TRITON}"
    if not (site / f"triton-{TRITON}.dist-info").exists():
        install = [
            "uv",
            "pip",
            "install",
            "--python",
            sys.executable,
            "--no-deps",
            "--target",
            site,
        ]
        subprocess.run([sys.executable, "-m", *install, f"triton=={TRITON}"], check=True)
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "TRITON_HIP_LLD_PATH": linker}


@pytest.mark.timeout(1800)
def test_every_kernel_compiles_for_gfx90a_within_64_kb(environment):
    command = [sys.executable, "-m", "tests.kernels.offline", "gfx90a"]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    compiled = [json.loads(line) for line in done.stdout.splitlines()]
    assert {each["triton"] for each in compiled} == {TRITON}
    assert [each for each in compiled if each["shared"] > SHARED_BYTES] == []

    sources = Path(everytoken_kernels.__file__).parent.rglob("*.py")
    text = "\n".join(path.read_text() for path in sources)
    named = re.findall(r"(?:\n +(?=\w+\[)|launch\(\s*)(\w+)", text)
    launched = set(re.findall(r"@triton.jit[^@]*?\ndef (\w+)", text)) & set(named)
    assert {each["kernel"] for each in compiled} == launched - HOPPER_ONLY
