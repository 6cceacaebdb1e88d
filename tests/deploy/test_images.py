import json
import os
import signal

import httpx
import pytest

from tests.deploy import dockerfile
from tests.deploy.programs import VENV_BIN, compose_services, output, server
from tests.support.real_engine import START_LIMIT_S, engine_environment, free_port

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def proxy_image(tmp_path_factory):
    folder = tmp_path_factory.mktemp("proxy-image")
    build = compose_services()["proxy"]["build"]
    return dockerfile.build(build["dockerfile"], folder, dockerfile.base_image(folder / "base"))


def on_loopback(parts, port):
    """What listens on every interface of a container listens on loopback here."""
    return [part.replace("0.0.0.0", "127.0.0.1").replace("8000", str(port)) for part in parts]


def variables(service):
    return {name: value for name, value in service["environment"].items() if value is not None}


def test_the_proxys_image_is_small_has_no_torch_and_is_not_root(proxy_image):
    packages = {path.name for path in proxy_image.root.glob("opt/*/lib/*/site-packages/*")}
    assert {"everytoken", "opentelemetry"} <= packages
    assert not {"torch", "triton", "vllm"} & packages
    assert int(output("du", "-sm", proxy_image.root).split()[0]) < 250
    # Kubernetes can check `runAsNonRoot` only for a number.
    assert int(proxy_image.settings["USER"].split(":")[0]) > 0


@pytest.mark.engine
def test_the_compose_services_serve_a_request(proxy_image, tmp_path):
    engine, proxy = (compose_services()[name] for name in ("engine", "proxy"))
    engine_port, port, admin_port = free_port(), free_port(), free_port()

    # The engine's image would take gigabytes, so its command runs on the vLLM that is here.
    engine_command = ["bash", f"{engine['build']['context']}/docker/start-engine"]
    engine_command += on_loopback(engine["command"], engine_port)
    engine_env = {k: v for k, v in variables(engine).items() if not v.startswith("/")}
    engine_env = engine_environment(**engine_env, PATH=f"{VENV_BIN}:{os.environ['PATH']}")

    env = proxy_image.env | {k: proxy_image.inside(v) for k, v in variables(proxy).items()}
    assert env["EVERYTOKEN_UPSTREAM"] == "http://engine:8000"
    assert env["EVERYTOKEN_HOST"] == env["EVERYTOKEN_ADMIN_HOST"] == "0.0.0.0"
    env |= {
        "EVERYTOKEN_UPSTREAM": f"http://127.0.0.1:{engine_port}",
        "EVERYTOKEN_HOST": "127.0.0.1",
        "EVERYTOKEN_PORT": str(port),
        "EVERYTOKEN_ADMIN_HOST": "127.0.0.1",
        "EVERYTOKEN_ADMIN_PORT": str(admin_port),
    }
    with (
        server(
            engine_command,
            f"http://127.0.0.1:{engine_port}/health",
            tmp_path / "engine.log",
            env=engine_env,
            limit_s=START_LIMIT_S,
        ),
        server(
            [*proxy_image.entrypoint, *proxy["command"]],
            f"http://127.0.0.1:{port}/readyz",
            tmp_path / "proxy.log",
            env=env,
        ) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as client,
    ):
        output(*on_loopback(engine["healthcheck"]["test"][1:], engine_port), env=engine_env)
        output(*on_loopback(proxy["healthcheck"]["test"][1:], port), env=env)
        request = {"model": engine["command"][0], "prompt": "One, two,", "stream": True}
        reply = client.post("/v1/completions", json=request | {"max_tokens": 3, "min_tokens": 3})
        assert reply.text.endswith("data: [DONE]\n\n")
        assert 'everytoken_slo_limit_seconds{metric="ttft"} 5' in client.get("/metrics").text
        assert "<html" in client.get(f"http://127.0.0.1:{admin_port}/").text
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0

    (trace,) = (proxy_image.root / "traces").glob("*.jsonl")
    record = json.loads(trace.read_text())
    assert (record["outcome"], record["output_tokens"]) == ("ok", 3)
    assert "0-4K" in proxy_image.run("everytoken report /traces")


def test_the_accelerator_image_adds_the_plugin_and_replaces_nothing(tmp_path):
    engine = compose_services("dcu", DCU_IMAGE="vendor")["engine"]
    python_bin = dockerfile.base_image(tmp_path / "base")
    (site,) = python_bin.parent.glob("lib/*/site-packages")
    # This NumPy is older than the proxy accepts, so a plain install would replace it.
    vendor = {"vllm": "0.18.1+vendor", "torch": "2.10.0+vendor", "triton": "3.4.0", "numpy": "1.21"}
    for name, version in vendor.items():
        info = site / f"{name}-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (python_bin / "vllm").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (python_bin / "vllm").chmod(0o755)
    before = set(site.glob("*.dist-info"))

    build = engine["build"]
    image = dockerfile.build(build["dockerfile"], tmp_path, python_bin, build["target"])

    (changed,) = before ^ set(site.glob("*.dist-info"))
    assert "[vllm.general_plugins]" in (changed / "entry_points.txt").read_text()
    assert "EVERYTOKEN_CPU" not in image.env
    received = output(*image.entrypoint, *engine["command"], env=image.env)
    assert received.splitlines() == ["serve", *engine["command"]]
