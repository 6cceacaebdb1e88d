"""One mutation in one case: the real `serve`, `replay` and `compare`, before a scripted engine."""

import os
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import httpx

from benchmarks.mutations.mutation import Mutation, mutations_in
from benchmarks.mutations.service import Case, Script, sessions
from tests.support.command import everytoken
from tests.support.fake_engine import FakeEngine
from tests.support.proxy import proxy_in_a_thread

SOUND = "the sound engine"
_CLIENTS, _TIMEOUT_S = 16, 5
_SECRET = {"EVERYTOKEN_SECRET": "the secret of the mutation benchmark"}
# The scripted engine takes no time, so any difference under these is this machine's own noise.
_GATE = """
[limits]
negligible_s = 0.6
negligible_tpot_s = 0.03
throughput_drop = 1
"""


class Trial(NamedTuple):
    name: str
    case: Case
    outcome: str  # the verdict, but a mutation's pass is `admitted` or `MISSED`; or `NO EFFECT`
    summary: str
    keys: set[str]  # of the limits that it broke, or may have

    @property
    def is_wrong(self) -> bool:
        return self.outcome != "pass" if self.name == SOUND else self.outcome.isupper()


class Bench:
    """It records the case once, in `folder`."""

    def __init__(self, case: Case, folder: Path, *, temperature: float = 0) -> None:
        self._case = case
        self._folder = Path(tempfile.mkdtemp(prefix=re.sub(r"\W+", "-", f"{case} "), dir=folder))
        self._recording, self._gate = self._folder / "recording", self._folder / "gate.toml"
        self._gate.write_text(_GATE)
        flags = ("--trace-dir", self._recording, "--capture", "full", "--tenant", "header:x-team")
        with (
            FakeEngine(Script(case)) as engine,
            proxy_in_a_thread(engine.url, *flags, "--no-request-log", env=_SECRET) as proxy,
            httpx.Client(base_url=proxy.url, trust_env=False, timeout=60) as client,
            ThreadPoolExecutor(_CLIENTS) as clients,
        ):

            def talk(session: list[tuple[str, dict[str, str], bytes]]) -> None:
                for route, headers, body in session:
                    client.post(route, content=body, headers=headers).raise_for_status()

            list(clients.map(talk, sessions(case, temperature)))

    def run(self, mutation: Mutation | None) -> Trial:
        name, mutate = (mutation.name, mutation.mutate) if mutation else (SOUND, None)
        out, load = self._folder / name, ("--concurrency", _CLIENTS, "--timeout", _TIMEOUT_S)
        script = Script(self._case, mutate, is_candidate=True)
        with FakeEngine(script) as engine, mock.patch.dict(os.environ, _SECRET):
            replayed = everytoken("replay", self._recording, engine.url, "--out", out, *load)
        assert replayed.code != 2, replayed.err
        result = everytoken("compare", self._recording, out, "--gate", self._gate, "--json").json
        outcome = result["verdict"]
        if mutation and not script.changed:
            outcome = "NO EFFECT"
        elif mutation and outcome == "pass":
            is_said = any(mutation.admits in line for line in result["coverage"]["not_judged"])
            outcome = "admitted" if is_said and mutation.beyond(self._case) else "MISSED"
        breaches = (breach for group in result["groups"] for breach in group["breaches"])
        keys = {breach["key"] for breach in breaches if breach["status"] != "noise"}
        return Trial(
            name, self._case, outcome, f"{script.changed} changed: {result['summary']}", keys
        )


def try_case(
    case: Case, names: list[tuple[str, str]], *, folder: Path, temperature: float
) -> list[Trial]:
    """The sound engine, and then each mutation, given by its module and its name."""
    bench = Bench(case, folder, temperature=temperature)
    chosen = [one for module, name in names for one in mutations_in(module) if one.name == name]
    return [bench.run(one) for one in (None, *chosen)]
