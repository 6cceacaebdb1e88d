"""The outside programs that these tests run. `.ci/install-monitoring` installs them."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest

ROOT = Path(__file__).parents[2]
VENV_BIN = Path(sys.executable).parent


def missing(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def program(name):
    path = shutil.which(name, path=f"{VENV_BIN}{os.pathsep}{os.environ['PATH']}")
    return path or missing(f"{name} is not installed: see .ci/install-monitoring")


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def compose_command(overlay=None):
    files = ["compose.yaml", *([f"compose.{overlay}.yaml"] if overlay else [])]
    options = [f"--file={ROOT / name}" for name in files]
    return [program("docker-compose"), f"--env-file={os.devnull}", *options, "config"]


def compose_services(overlay=None, **variables):
    """The services as Compose resolves them, under these variables alone."""
    text = output(*compose_command(overlay), "--format=json", env=variables)
    return json.loads(text)["services"]


def eventually(condition, what, limit_s=120):
    deadline = time.monotonic() + limit_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.1)
    return result


@contextlib.contextmanager
def server(command, ready_url, log_path, *, status=200, limit_s=120, **options):
    """Run `command` until the block ends, and enter it once `ready_url` answers with `status`."""
    with log_path.open("wb") as log:
        process = subprocess.Popen(
            command, stdout=log, stderr=log, start_new_session=True, cwd=log_path.parent, **options
        )

    def ready():
        assert process.poll() is None, log_path.read_text()[-8000:]
        with contextlib.suppress(httpx.TransportError):
            return client.get(ready_url).status_code == status

    try:
        with httpx.Client(trust_env=False) as client:
            eventually(ready, ready_url, limit_s)
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
