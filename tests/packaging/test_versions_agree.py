"""Each list of the vLLMs that we support names the same ones."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml

from everytoken.launch.vllm_options import KNOWN
from everytoken_engine import compat

ROOT = Path(__file__).parents[2]
EXTRAS = {
    version: extra
    for extra, version in re.findall(
        r'(?m)^(engine\S*) = \["vllm==([\d.]+)"', (ROOT / "pyproject.toml").read_text()
    )
}
VERSIONS = sorted(EXTRAS, key=lambda each: [*map(int, each.split("."))])


def series(version):
    return version.rpartition(".")[0]


def planned(*arguments):
    command = ["make", "--dry-run", "--always-make", *arguments]
    # MAKEFLAGS would pass on the variables of the make that runs this test.
    done = subprocess.run(
        ["env", "-u", "MAKEFLAGS", *command], cwd=ROOT, capture_output=True, text=True, check=True
    )
    return re.findall(r"--editable '\.\[([\w-]+)", done.stdout)


def test_the_launcher_and_the_plugin_have_each_version():
    assert [options.version for options in KNOWN] == list(compat._PARTS) == VERSIONS


@pytest.mark.parametrize("version", VERSIONS)
def test_make_installs_the_version_that_it_is_given(version):
    for arguments in (["run", f"VLLM={version}"], ["run", f"VLLM={series(version)}"]):
        assert planned(*arguments) == [EXTRAS[version]]
    assert planned(f"test-{series(version)}") == [EXTRAS[version]]


def test_make_and_ci_together_test_each_version():
    oldest, *between, newest = VERSIONS
    assert planned("test") == [EXTRAS[oldest], EXTRAS[newest]] == ["engine", "engine-latest"]
    assert sorted(planned("test-all")) == sorted(EXTRAS.values())
    jobs = yaml.safe_load((ROOT / ".github/workflows/ci.yml").read_text())["jobs"]
    assert jobs["between"]["strategy"]["matrix"]["vllm"] == [*map(series, between)]


def test_the_nvidia_image_has_the_newest():
    assert f"vllm-openai:v{VERSIONS[-1]}\n" in (ROOT / "docker/engine.Dockerfile").read_text()
