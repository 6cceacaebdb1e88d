"""The real `everytoken serve`, in a process of its own or in a thread of this one."""

import asyncio
import functools
import logging
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import httpx
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from everytoken.cli import serve, serving
from everytoken.cli.main import app_of
from everytoken.export.outlet import Outlet

BANNER = re.compile(r"ready at (\S+)/v1\n +metrics +(\S+)\n +inspector +(\S+)\n")


class RunningProxy:
    def __init__(self, process, log_file):
        self.process = process
        self._log_file = log_file
        deadline = time.monotonic() + 120
        while not (banner := BANNER.search(self.log())):
            assert process.poll() is None and time.monotonic() < deadline, self.log()
            time.sleep(0.02)
        self.url, self.metrics_url, self.admin_url = banner.groups()
        self.port = httpx.URL(self.url).port

    def log(self):
        return self._log_file.read_text()

    def samples(self):
        text = httpx.get(self.metrics_url, trust_env=False, verify=False, timeout=60).text
        return [_sample(line) for line in text.split("\n") if line and not line.startswith("#")]

    def metric(self, name, **labels):
        """The sum over all series of `everytoken_<name>` that have these labels."""
        return total(self.samples(), name, **labels)


@functools.lru_cache(maxsize=1 << 16)  # most lines are those of the last scrape
def _sample(line):
    [family] = text_string_to_metric_families(line)
    return family.samples[0]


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


class _Thread(threading.Thread):
    """Stands in for the process, as far as `poll`, `terminate` and `wait` go."""

    def __init__(self, service, log):
        super().__init__(daemon=True)
        self._service, self._log = service, log
        self._loop = uvloop.new_event_loop()
        self._stops = asyncio.Event(), asyncio.Event()

    def run(self):
        log = self._log
        self._loop.run_until_complete(
            serving.serve(self._service, stdout=log, stderr=log, stops=self._stops)
        )
        log.finish()

    def poll(self):
        return None if self.is_alive() else 0

    def terminate(self):
        self._loop.call_soon_threadsafe(self._stops[self._stops[0].is_set()].set)

    def wait(self, timeout):
        self.join(timeout)
        return self.poll()

    def close(self):
        self.terminate()
        self.wait(0.5)
        self.terminate()
        assert self.wait(45) == 0
        self._loop.close()


@contextmanager
def proxy_in_a_thread(upstream_url, *flags, env=None):
    """Quick to start. It has no signals, descriptors or memory of its own."""
    flags = ["--upstream", upstream_url, "--port", "0", "--admin-port", "0", *map(str, flags)]
    with tempfile.NamedTemporaryFile() as file, mock.patch.dict(os.environ, env or {}):
        with mock.patch.object(serve, "run") as run:
            app_of("serve")(flags, standalone_mode=False)
        log = Outlet(file.fileno())
        handler = logging.StreamHandler(log)
        logging.getLogger().addHandler(handler)
        thread = _Thread(run.call_args.args[0], log)
        thread.start()
        try:
            yield RunningProxy(thread, Path(file.name))
        finally:
            thread.close()
            logging.getLogger().removeHandler(handler)
