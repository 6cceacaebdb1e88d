"""Uses everytoken as a user's program would, and lists what such a program can rely on.

`record.py` runs this against a release, and the tests run it against today's code. Each `observe_`
function returns a set of facts, as lines of text. Today's must include the release's.
"""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import httpx
import typer

from everytoken.cli.main import app_of
from tests.launch.fake_vllm import FakeVllm
from tests.replay.engine import Model, modelled_engine
from tests.replay.recordings import SECRET, converse, post
from tests.support.fake_engine import FakeEngine
from tests.support.proxy import running_proxy

RECORDINGS = Path(__file__).parents[1] / "proxy/streams/vllm-0.18.1"
GENERATIONS = {
    "chat_cjk_noids": "/v1/chat/completions",
    "chat_n2_nonstream": "/v1/chat/completions",
    "chat_err_midstream_enginedead": "/v1/chat/completions",
    "qwen3_coder_tool": "/v1/chat/completions",
    "comp_batch_n2": "/v1/completions",
    "responses_stream": "/v1/responses",
    "messages_stream": "/v1/messages",
}
ROUTES = [
    *("GET /v1/models", "GET /health", "GET /ping", "GET /version", "POST /v1/embeddings"),
    *("POST /tokenize", "POST /detokenize", "POST /score", "POST /sleep"),
    *("GET /metrics", "GET /metrics/engine", "GET /livez", "GET /readyz"),
]
SWEEP = (
    "sweep m --out sweep --gate gate.toml --requests 8 --no-control --accuracy-data hotpotqa.jsonl "
    """--accuracy-length 512 --variant "fast: FAKE_SLOWDOWN='{\\"10\\": 0.5}'" --json"""
)
# Each is run in a copy of the release's folder.
COMMANDS = [
    "report traces --json --html report.html",
    "report sweep/baseline --json",
    "report missing --json",
    "compare traces traces --gate gate.toml --json",
    "compare sweep/baseline sweep/fast --gate gate.toml --json --html verdict.html",
    "compare sweep/baseline sweep/fast --gate contest --json",
    "compare accuracy.json accuracy.json --json",
    "accuracy predictions/hotpotqa.jsonl --out scored --json",
    "check --json -- --max-num-seqs 128 --vendor-mode",
    "check --json -- vllm serve m --max-num-seqs 256",
    "check --json -- --max-num-seqs",
    SWEEP,
    "report full --by tenant --json",
    "explain full --json",
    "compare full full-replayed --gate service --json",
    "purge shape shape-replayed --tenant a",
]
REPLAY = "replay {mode} {url} --out {out} --concurrency 1 --json"
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}


def json_facts(name, value):
    """Each key and its type. A null promises the key alone."""
    facts = {name}
    if value is not None:
        facts.add(f"{name}: {_JSON_TYPES.get(type(value), 'object')}")
    if isinstance(value, dict):
        facts = facts.union(*(json_facts(f"{name}.{key}", each) for key, each in value.items()))
    elif isinstance(value, list):
        facts = facts.union(*(json_facts(f"{name}[]", each) for each in value))
    return facts


def observe_options(commands):
    facts = set()
    for name in commands:
        command = typer.main.get_command(app_of(name))
        prefix = command.context_settings.get("auto_envvar_prefix")
        for option in command.params:
            if option.param_type_name != "option":
                continue
            takes = "no value" if option.is_flag else f"{option.nargs} value"
            for spelling in (*option.opts, *option.secondary_opts):
                facts.add(f"{name} {spelling} takes {takes}")
            first = f"{name} {option.opts[0]}"
            if option.multiple:
                facts.add(f"{first} can be repeated")
            if not option.required:
                facts.add(f"{first} can be left out")
            if variable := option.envvar or (prefix and f"{prefix}_{option.name.upper()}"):
                facts.add(f"{first} is also {variable}")
    return facts


async def _replay(call):
    """Answer with the recording that the request's header names."""
    if not (name := call.headers.get("x-recording")):
        return await call.reply({})
    [file] = RECORDINGS.glob(f"{name}.response.*")
    await (call.stream if file.suffix == ".sse" else call.reply)(file.read_bytes())


def observe_proxy(trace_folder):
    facts = set()
    flags = ("--trace-dir", trace_folder, "--forward", "/score", "--max-body-bytes", 9000)
    env = {"EVERYTOKEN_SLO_TTFT": "60", "EVERYTOKEN_SLO_TPOT": "60"}
    with (
        FakeEngine(_replay) as engine,
        running_proxy(engine.url, *flags, env=env) as proxy,
        httpx.Client(base_url=proxy.url, trust_env=False, timeout=60) as client,
    ):
        for name, path in GENERATIONS.items():
            body = json.loads((RECORDINGS / f"{name}.request.json").read_text())
            reply = client.post(path, json=body, headers={"x-recording": name})
            facts.add(f"POST {path} answers {reply.status_code}")
            facts |= {f"POST {path} has the header {header}" for header in reply.headers}
        for route in ROUTES:
            facts.add(f"{route} answers {client.request(*route.split()).status_code}")
        facts.add(f"the inspector answers {client.get(proxy.admin_url).status_code}")
        refusal = client.post("/v1/completions", json={"prompt": "x" * 9000})
        facts.add(f"a body over the limit answers {refusal.status_code}")
        facts |= json_facts("a refusal", refusal.json())
        for sample in proxy.samples():
            labels = dict(sample.labels)
            if sample.name.startswith("everytoken_"):
                facts.add(f"metric {sample.name} has the labels ({', '.join(sorted(labels))})")
                facts |= {
                    f"metric label {key} can be {labels[key]}"
                    for key in labels.keys() - {"le", "version"}
                }
        proxy.process.terminate()
        facts.add(f"serve exits on SIGTERM with {proxy.process.wait(60)}")
        for line in proxy.log().splitlines():
            facts |= json_facts("the request log", json.loads(line)) if line[0] == "{" else set()
    for file in Path(trace_folder).glob("*.jsonl"):
        for line in file.read_text().splitlines():
            facts |= json_facts("a trace", json.loads(line))
    return facts


def record_traffic(folder, mode):
    """Two tenants' sessions, a request on each other route, and one that the engine refuses."""
    flags = ["--trace-dir", folder, "--capture", mode, "--tenant", "header:x-team"]
    flags += ["--label", "replica=a", *(["--capture-logprobs"] if mode == "full" else [])]
    asked = {"model": "m", "stream": True}
    with modelled_engine() as engine, running_proxy(engine.url, *flags, env=SECRET) as proxy:
        converse(proxy.url, ["One?", "Two?", "Three?"], session="s", x_team="a")
        converse(proxy.url, ["Eins?", "Zwei?"], session="s", x_team="b")
        post(proxy.url, "/v1/completions", {"model": "m", "prompt": "Once " * 9}, x_team="a")
        post(proxy.url, "/v1/responses", asked | {"input": "Why? " * 9}, x_team="b")
        post(proxy.url, "/v1/messages", asked | {"messages": [{"content": "How? " * 9}]})
        post(proxy.url, "/v1/completions", {"model": "unheard-of", "prompt": "x"}, x_team="b")


def observe_replay(shell, mode, out):
    """Its facts, and the prompts that reached the engine, as ids."""
    model = Model()
    with FakeEngine(model) as engine:
        facts = shell.observe(REPLAY.format(mode=mode, url=engine.url, out=out))
    return facts, [call.prompt for call in model.served]


class Shell:
    """Runs commands in a folder, with a fake vLLM."""

    def __init__(self, folder, scratch):
        self.folder = folder
        self.vllm = FakeVllm(scratch)

    def run(self, line):
        # A sweep's folder remembers the engine's variables, so the machine's own are left out.
        own = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
        return subprocess.run(
            [sys.executable, "-m", "everytoken", *shlex.split(line)],
            cwd=self.folder,
            env={**own, **self.vllm.env, "EVERYTOKEN_CPU": "1"},
            capture_output=True,
            text=True,
        )

    def observe(self, line):
        done = self.run(line)
        facts = {f"exits with {done.returncode}"}
        if done.stdout and "--json" in line:
            facts |= json_facts("output", json.loads(done.stdout))
        return facts
