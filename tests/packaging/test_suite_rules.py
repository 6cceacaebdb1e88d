"""The suite's own guards, each tried on a test that breaks it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# What vLLM does first in each of its processes.
LOAD_PLUGIN = (
    "from importlib.metadata import entry_points; "
    "entry_points(group='vllm.general_plugins')['engine_alarm'].load()()"
)
WARN = "import warnings; warnings.warn_explicit('old', DeprecationWarning, 'f', 1, {!r})"
CASES = f"""
import subprocess, sys, pytest

def test_unmarked():
    subprocess.run([sys.executable, "-c", {LOAD_PLUGIN!r}])

@pytest.mark.engine
def test_marked():
    subprocess.run([sys.executable, "-c", {LOAD_PLUGIN!r}], check=True)

@pytest.mark.parametrize("module", ["everytoken.relay", "everytoken_kernels.gdn", "other"])
class TestWarnings:
    def test_here(self, module):
        exec({WARN!r}.format(module))

    def test_child(self, module):
        subprocess.run([sys.executable, "-c", {WARN!r}.format(module)], check=True)
"""


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    file = tmp_path_factory.mktemp("cases") / "test_cases.py"
    file.write_text(CASES)
    command = [sys.executable, "-m", "pytest", "-c", "pyproject.toml", "-p", "tests.conftest"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    done = subprocess.run(
        [*command, "-p", "no:cacheprovider", file],
        cwd=ROOT,
        env=env,
        capture_output=True,
        text=True,
    )
    lines = [line for line in done.stdout.splitlines() if line.startswith(("FAILED", "ERROR"))]
    return {line.split()[1].rpartition("::")[2] for line in lines}


def test_a_test_that_starts_vllm_needs_its_mark(faults):
    assert "test_unmarked" in faults and "test_marked" not in faults


def test_a_warning_from_our_code_is_an_error_in_every_process(faults):
    assert faults - {"test_unmarked"} == {
        f"test_{place}[{module}]"
        for place in ("here", "child")
        for module in ("everytoken.relay", "everytoken_kernels.gdn")
    }
