import json
import shlex
import subprocess
import sys

import pytest

GATE = """\
[tiers.long]
weight = 60
prompt_tokens = [20, 40]

[tiers.short]
weight = 40
prompt_tokens = [0, 20]
"""


class Sweeper:
    """`everytoken sweep` in a folder that has `gate.toml`. Random prompts have 10 and 30 tokens."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "gate.toml").write_text(GATE)

    def start(self, line, env, command="sweep"):
        return subprocess.Popen(
            [sys.executable, "-m", "everytoken", command, *shlex.split(line)],
            cwd=self.folder,
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, line, env, command="sweep"):
        with self.start(line, env, command) as process:
            try:
                output, progress = process.communicate()
            finally:
                process.kill()
        assert "Traceback" not in progress, progress
        return process.returncode, output, progress

    def entries(self):
        ranking = json.loads((self.folder / "out/ranking.json").read_text())
        return {entry["name"]: entry for entry in ranking["variants"]}


@pytest.fixture
def sweeper(tmp_path):
    return Sweeper(tmp_path)
