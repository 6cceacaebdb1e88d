"""The Compose file in real containers. It builds 9 GB, so only `pytest -m containers` runs it.

WITHOUT_GRAFANA=1 leaves Grafana out, for a machine that cannot pull its image.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from tests.deploy.fleet import Prometheus
from tests.deploy.programs import ROOT, eventually, output
from tests.support.real_engine import MODEL, free_port, model_folder

pytestmark = [pytest.mark.containers, pytest.mark.slow, pytest.mark.timeout(3600)]

KEY = "the-clients-key"
STEPS = "cat /traces/*.steps"
HAS_GRAFANA = not os.environ.get("WITHOUT_GRAFANA")


class Project:
    """A Compose project of its own name, on ports of its own."""

    def __init__(self, models):
        names = ("EVERYTOKEN_PORT", "EVERYTOKEN_ADMIN_PORT", "PROMETHEUS_PORT", "GRAFANA_PORT")
        self.ports = {name: free_port() for name in (*names, "INSPECT_PORT")}
        self.env = {name: value for name, value in os.environ.items() if "EVERYTOKEN" not in name}
        self.env |= {name: str(port) for name, port in self.ports.items()} | {
            "COMPOSE_PROJECT_NAME": f"everytoken-test-{uuid.uuid4().hex[:8]}",
            "ENGINE_MODELS_DIR": str(models),
            "ENGINE_MODEL": "/models/small",
            "ENGINE_FLAGS": f"--served-model-name {MODEL}",
            "VLLM_API_KEY": KEY,
            "EVERYTOKEN_TENANT": "key",
            "EVERYTOKEN_CAPTURE": "shape",
            "EVERYTOKEN_MAX_GAP": "2",
            "EVERYTOKEN_TENANT_WEIGHT": "search=3 batch=0.5",
            "EVERYTOKEN_SLO_TTFT": "300",
            "EVERYTOKEN_SLO_TPOT": "30",
        }
        program = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
        self.command = [*program, f"--env-file={os.devnull}", f"--file={ROOT / 'compose.yaml'}"]

    def run(self, *arguments):
        return output(*self.command, *arguments, env=self.env, stdin=subprocess.DEVNULL)

    def client(self, port="EVERYTOKEN_PORT"):
        url = f"http://127.0.0.1:{self.ports[port]}"
        return httpx.Client(base_url=url, trust_env=False, timeout=600)

    def ask(self, text="Name three rivers.", stream=True):
        """The id of a request that was answered."""
        request = {"model": MODEL, "stream": stream, "max_tokens": 6, "min_tokens": 6}
        request["messages"] = [{"role": "user", "content": text}]
        with self.client() as client:
            headers = {"authorization": f"Bearer {KEY}"}
            reply = client.post("/v1/chat/completions", json=request, headers=headers)
        assert reply.is_success and (not stream or reply.text.endswith("data: [DONE]\n\n"))
        return reply.headers["x-request-id"]

    def trace(self, request_id):
        def found():
            lines = self.run(
                "exec", "proxy", "sh", "-c", "cat /traces/*.jsonl || true"
            ).splitlines()
            return [json.loads(line) for line in lines if request_id in line]

        return eventually(found, "the trace")[0]


@pytest.fixture(scope="module")
def project(request, tmp_path_factory):
    if request.config.option.markexpr != "containers":
        pytest.skip("only `-m containers` builds and starts the containers")
    models = tmp_path_factory.mktemp("models")
    shutil.copytree(model_folder(), models / "small")
    project = Project(models)
    try:
        project.run("up", "--wait", "proxy", "prometheus", *["grafana"] * HAS_GRAFANA)
        with ThreadPoolExecutor() as pool:
            asked = [pool.submit(project.ask), pool.submit(project.ask, "Go on. " * 10, False)]
        project.ids = [each.result() for each in asked]
        project.tenant = project.trace(project.ids[0])["tenant"]
        yield project
    finally:
        print(project.run("logs", "--tail", "100"))
        project.run("down", "--volumes", "--remove-orphans")


def commands_in(page):
    """The arguments of each `docker compose` line that reads traces or logs."""
    text = (ROOT / "docs" / page).read_text()
    return [
        shlex.split(line)
        for line in re.findall(r"^docker compose ((?:exec|run|logs) .*)", text, re.M)
    ]


def test_prometheus_has_the_tenants_and_the_engine_and_clients_see_no_tenant(project):
    with project.client() as client:
        public = client.get("/metrics").text
    assert "everytoken_requests_total" in public and project.tenant not in public
    with project.client("PROMETHEUS_PORT") as client:
        values = Prometheus(client).values
        met = 'sum by (tenant) (everytoken_tenant_slo_requests_total{result="met"}) >= 2'
        assert eventually(lambda: values(met, "tenant"), "the tenant").keys() == {project.tenant}
        both = {"everytoken": 1, "everytoken-engine": 1}
        eventually(lambda: values('up{instance="proxy:8000"}', "job") == both, "both jobs")
        assert values("everytoken_trace_dir_info", "path") == {"/traces": 1}


def test_the_proxys_image_is_small_has_spans_and_no_torch_and_is_not_root(project):
    def ask(command):
        return project.run("exec", "proxy", "sh", "-c", command).split()

    packages = set(ask("ls /opt/everytoken/lib/*/site-packages"))
    assert {"everytoken", "opentelemetry"} <= packages
    assert not {"torch", "triton", "vllm"} & packages
    assert int(ask("du -sm /opt/everytoken")[0]) < 500  # half of it is Polars
    assert ask("id -u") == ["10001"]


def test_the_engine_paces(project):
    with project.client("PROMETHEUS_PORT") as client:
        values = Prometheus(client).values
        eventually(lambda: values("everytoken_paced_steps_total > 0"), "a paced step")
        assert values("everytoken_max_gap_seconds") == {None: 2}


def test_an_index_of_captures_has_room_to_outgrow_its_memory(project):
    fill = (
        "from everytoken.store.captures.index import Index;"
        "Index().database.execute('INSERT INTO requests (entry) VALUES (randomblob(50000000))')"
    )
    project.run("exec", "proxy", "python3", "-c", fill)


def test_the_manuals_commands_work_as_written(project):
    commands = [each for page in ("deploy.md", "runbook.md") for each in commands_in(page)]
    assert len(commands) > 5
    for command in (each for each in commands if each[0] != "run"):
        assert project.run(*command)
    story = json.loads(project.run("exec", "proxy", "everytoken", "explain", "/traces", "--json"))
    told = {each["id"]: each for each in story["requests"]}
    for request_id in project.ids:
        assert told[request_id]["inferred"] == [], "the engine's steps did not arrive"
        trace = project.trace(request_id)
        assert trace["engine_s"], (trace, project.run("exec", "proxy", "sh", "-c", STEPS))


def test_both_inspectors_list_the_requests(project):
    (command,) = (each for each in commands_in("deploy.md") if each[0] == "run")
    container = project.run("run", "--detach", *command[1:]).split()[-1]

    def lists_them(client):
        with suppress(httpx.TransportError):
            return project.ids[0] in client.get("/api/requests").text

    for name in ("EVERYTOKEN_ADMIN_PORT", "INSPECT_PORT"):
        with project.client(name) as client:
            eventually(lambda client=client: lists_them(client), name)
    assert output("docker", "inspect", "--format={{json .State.Health}}", container) == "null\n"
    output("docker", "stop", container)


@pytest.mark.skipif(not HAS_GRAFANA, reason="WITHOUT_GRAFANA is set")
def test_grafana_has_the_dashboard(project):
    with project.client("GRAFANA_PORT") as client:
        eventually(lambda: client.get("/api/dashboards/uid/everytoken").is_success, "the dashboard")


def test_the_secret_traces_and_captures_outlive_the_container(project):
    project.run("rm", "--stop", "--force", "--volumes", "proxy")
    project.run("up", "--wait", "--no-build", "--no-deps", "proxy")
    assert project.trace(project.ask())["tenant"] == project.trace(project.ids[1])["tenant"]
    assert project.tenant.startswith("key-")
    export = ("everytoken", "export", "/traces", "--format", "mooncake")
    eventually(lambda: project.run("exec", "proxy", *export).count("\n") == 3, "three captures")
    project.run("exec", "proxy", "everytoken", "purge", "/traces", "--tenant", KEY)
    assert project.tenant not in project.run(
        "exec", "proxy", "sh", "-c", "cat /traces/*.jsonl || true"
    )
