"""Puts `fake_vllm_main.py` on PYTHONPATH as vLLM, and watches the processes that it starts."""

import json
import os
import shutil
import time
from pathlib import Path

WAIT_LIMIT_S = 120


class FakeVllm:
    def __init__(self, folder):
        package = folder / "site/vllm/entrypoints/cli"
        package.mkdir(parents=True)
        (folder / "site/vllm/__init__.py").touch()
        shutil.copy(Path(__file__).with_name("fake_vllm_main.py"), package / "main.py")
        self.path = folder / "events.jsonl"
        self.path.touch()
        paths = filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")])
        self.env = {"PYTHONPATH": os.pathsep.join(paths), "FAKE_EVENTS": str(self.path)}

    def environment(self, **extra):
        own = {k: v for k, v in os.environ.items() if not k.startswith("EVERYTOKEN_")}
        return {**own, "EVERYTOKEN_CPU": "1", **self.env, **extra}

    def events(self, kind):
        whole_lines = self.path.read_text().split("\n")[:-1]
        return [event for event in map(json.loads, whole_lines) if event["kind"] == kind]

    def survivors(self):
        events = self.events("serve") + self.events("bench")
        pids = [event.get(key) for event in events for key in ("pid", "core", "supervisor")]
        return [pid for pid in pids if pid and is_running(pid)]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def descendants(pid):
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            parents[int(stat.parent.name)] = int(stat.read_text().rpartition(")")[2].split()[1])
        except OSError:
            continue
    found = [pid]
    for parent in found:
        found += [child for child, its_parent in parents.items() if its_parent == parent]
    return found[1:]


def wait_until(condition, limit_s=WAIT_LIMIT_S):
    deadline = time.monotonic() + limit_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value
