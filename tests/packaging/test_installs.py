"""Installs as users make them, each in a new environment and run from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import httpx
import pytest

from tests.support.fake_engine import FakeEngine
from tests.support.proxy import RunningProxy

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PACKAGES = ("proxy/everytoken", "engine_ext/everytoken_engine", "kernels/everytoken_kernels")
MONITORING = {
    "dashboards/everytoken.json": "everytoken/monitoring/dashboard.json",
    "deploy/prometheus/rules.yml": "everytoken/monitoring/rules.yml",
}
UV = (sys.executable, "-m", "uv", "--no-config")
ENV = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "EVERYTOKEN_", "GIT_"))}
BENCH_RESULT = {
    "duration": 2.0,
    "completed": 1,
    "total_input_tokens": 5000,
    "total_output_tokens": 10,
    "p99_ttft_ms": 900.0,
    "p99_tpot_ms": 90.0,
}


def run(*command, cwd=None, status=0):
    done = subprocess.run(command, cwd=cwd, env=ENV, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, so that uncommitted work is tested too."""
    folder = tmp_path_factory.mktemp("repository")
    for package in PACKAGES:
        shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore", *MONITORING):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    settings = ("user.name=test", "user.email=test@example.com", "commit.gpgsign=false")
    run("git", *(word for s in settings for word in ("-c", s)), "commit", "-m", "Test", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built by way of the source archive, so that both are whole."""
    folder = tmp_path_factory.mktemp("dist")
    run(*UV, "build", "--python", sys.executable, "--out-dir", folder, repository)
    [file] = folder.glob("*.whl")
    return file


def oldest_python():
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for python in (shutil.which("python3.10"), *pyenv.glob("versions/3.10*/bin/python")):
        if python and not subprocess.run([python, "-V"], capture_output=True).returncode:
            return python
    pytest.skip("Python 3.10 is not installed")


def new_environment(folder, python=sys.executable):
    run(*UV, "venv", "--python", python, folder / "venv")
    return folder / "venv/bin/python"


def check_install(python, folder):
    everytoken = python.with_name("everytoken")
    listed = run(*UV, "--quiet", "pip", "list", "--python", python, "--format=json")
    names = {package["name"].lower() for package in json.loads(listed)}
    assert "everytoken" in names
    assert not names & {"torch", "triton", "vllm", "transformers"}

    with FakeEngine() as engine, (folder / "proxy.log").open("w") as log:
        options = ["--upstream", engine.url, "--port=0", "--admin-port=0", "--trace-dir=traces"]
        process = subprocess.Popen(
            [everytoken, "serve", *options], stdout=log, stderr=log, cwd=folder, env=ENV
        )
        try:
            proxy = RunningProxy(process, folder / "proxy.log")
            request = {"model": "m", "messages": [], "stream": True}
            with httpx.Client(trust_env=False, timeout=60) as client:
                assert '"Hi"' in client.post(f"{proxy.url}/v1/chat/completions", json=request).text
                assert "<html" in client.get(proxy.admin_url).text
            assert proxy.metric("output_tokens_total") == 2
            process.terminate()
            assert process.wait(60) == 0, proxy.log()
        finally:
            process.kill()
            process.wait()

    assert "1 request" in run(everytoken, "report", "traces", "--html", "page.html", cwd=folder)
    assert "<svg" in (folder / "page.html").read_text()
    (folder / "run.json").write_text(json.dumps(BENCH_RESULT))
    verdict = run(
        everytoken, "compare", "run.json", "run.json", "--gate=contest", cwd=folder, status=1
    )
    assert "8-16K: missing" in verdict  # so the built-in gate came with the package
    assert "locked" in run(everytoken, "check", "--", "--max-num-seqs=1", cwd=folder, status=1)
    assert "--out" in run(everytoken, "accuracy", "--help", cwd=folder)
    for command in (["serve", "org/model"], ["sweep", "org/model", "--out", "sweep"]):
        [advice] = run(everytoken, *command, cwd=folder, status=2).splitlines()
        assert "vLLM is not installed" in advice and "pip install" in advice


def test_the_wheel_holds_every_source_file_and_the_plugins_entry_points(repository, wheel):
    sources = {
        str(file.relative_to((repository / package).parent))
        for package in PACKAGES
        for file in (repository / package).rglob("*")
        if file.is_file()
    } | {*MONITORING.values()}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == sources
        [points] = [archive.read(n) for n in archive.namelist() if n.endswith("entry_points.txt")]
    assert b"[vllm.general_plugins]" in points and b"[vllm.platform_plugins]" in points


def test_a_wheel(wheel, tmp_path):
    python = new_environment(tmp_path)
    run(*UV, "pip", "install", "--python", python, wheel)
    check_install(python, tmp_path)


def test_pip_with_a_git_url(repository, tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    run(python, "-m", "pip", "install", "--no-compile", f"git+{repository.as_uri()}", cwd=tmp_path)
    check_install(python, tmp_path)


def test_the_oldest_python_with_the_oldest_dependencies(repository, wheel, tmp_path):
    python = new_environment(tmp_path, oldest_python())
    install = (*UV, "pip", "install", "--python", python)
    run(*install, "--resolution=lowest-direct", "-r", repository / "pyproject.toml")
    run(*install, "--no-deps", wheel)
    check_install(python, tmp_path)
    # The plugin and the kernels need torch to import, but not to be parsed.
    run(python, "-m", "compileall", "-q", *(tmp_path / "venv").glob("lib/*/*/everytoken_*"))
