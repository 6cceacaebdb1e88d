"""The real `everytoken serve`, in a process of its own."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

BANNER = re.compile(r"ready at (\S+)/v1\n.*\n +inspector +(\S+)\n")


class RunningProxy:
    def __init__(self, process, log_file):
        self.process = process
        self._log_file = log_file
        deadline = time.monotonic() + 120
        while not (banner := BANNER.search(self.log())):
            assert process.poll() is None and time.monotonic() < deadline, self.log()
            time.sleep(0.02)
        self.url, self.admin_url = banner.groups()
        self.port = httpx.URL(self.url).port

    def log(self):
        return self._log_file.read_text()

    def samples(self):
        text = httpx.get(f"{self.url}/metrics", trust_env=False, verify=False, timeout=60).text
        return [s for family in text_string_to_metric_families(text) for s in family.samples]

    def metric(self, name, **labels):
        """The sum over all series of `everytoken_<name>` that have these labels."""
        return total(self.samples(), name, **labels)


def total(samples, name, **labels):
    return sum(
        sample.value
        for sample in samples
        if sample.name == f"everytoken_{name}" and labels.items() <= sample.labels.items()
    )


@contextmanager
def running_proxy(upstream_url, *flags, env=None):
    command = [sys.executable, "-m", "everytoken", "serve", "--upstream", upstream_url]
    command += ["--port", "0", "--admin-port", "0", *map(str, flags)]
    with tempfile.TemporaryDirectory() as folder:
        log_file = Path(folder, "proxy.log")
        with log_file.open("w") as log:
            process = subprocess.Popen(
                command, stdout=log, stderr=log, cwd=folder, env={**os.environ, **(env or {})}
            )
        try:
            yield RunningProxy(process, log_file)
        finally:
            process.terminate()
            try:
                process.wait(45)
            finally:
                process.kill()
                process.wait()
