import re
import shutil

import httpx
import kubernetes_validate
import pytest
import yaml

from tests.deploy.programs import (
    ROOT,
    VENV_BIN,
    compose_services,
    eventually,
    output,
    program,
    server,
)
from tests.support.fake_engine import FakeEngine
from tests.support.real_engine import free_port

FOLDER = ROOT / "deploy/kubernetes"


@pytest.fixture(scope="module", params=["base", "nvidia", "dcu"])
def variant(request):
    return request.param


@pytest.fixture(scope="module")
def resources(variant):
    return list(yaml.safe_load_all(output(program("kubectl"), "kustomize", FOLDER / variant)))


@pytest.fixture
def template(resources):
    (pods,) = (each for each in resources if each["kind"] == "StatefulSet")
    return pods["spec"]["template"]


@pytest.fixture
def containers(template):
    return {each["name"]: each for each in template["spec"]["containers"]}


def variables(container):
    return {each["name"]: each.get("value") or each["valueFrom"] for each in container["env"]}


def test_manifests_match_the_kubernetes_schema(resources):
    assert len(resources) == 5
    for resource in resources:
        kubernetes_validate.validate(resource, "1.33", strict=True)


def test_the_engine_is_reached_through_its_sidecar_alone(resources, template, containers):
    flags = dict(flag.split("=", 1) for flag in containers["engine"]["args"] if "=" in flag)
    upstream = variables(containers["proxy"])["EVERYTOKEN_UPSTREAM"]
    assert upstream == f"http://{flags['--host']}:{flags['--port']}" == "http://127.0.0.1:8001"
    port, _ = containers["proxy"]["ports"]
    for service in (each["spec"] for each in resources if each["kind"] == "Service"):
        assert service["selector"] == template["metadata"]["labels"]
        assert [each["targetPort"] for each in service["ports"]] == [port["name"]]


def test_traces_outlive_the_pod_on_a_volume_that_the_proxy_can_write(resources, containers):
    (pods,) = (each["spec"] for each in resources if each["kind"] == "StatefulSet")
    folder = variables(containers["proxy"])["EVERYTOKEN_TRACE_DIR"]
    mounts = {each["mountPath"]: each["name"] for each in containers["proxy"]["volumeMounts"]}
    assert mounts[folder] in [claim["metadata"]["name"] for claim in pods["volumeClaimTemplates"]]
    assert mounts[folder] not in [each["name"] for each in pods["template"]["spec"]["volumes"]]
    group = pods["template"]["spec"]["securityContext"]["fsGroup"]
    assert f"USER {group}:{group}" in (ROOT / "docker/proxy.Dockerfile").read_text()


def test_the_secret_outlives_the_pod_apart_from_traces_and_tools_have_room(resources, containers):
    (pods,) = (each["spec"] for each in resources if each["kind"] == "StatefulSet")
    mounts = {each["mountPath"]: each["name"] for each in containers["proxy"]["volumeMounts"]}
    (state,) = re.findall(r"XDG_STATE_HOME=(\S+)", (ROOT / "docker/proxy.Dockerfile").read_text())
    claims = {claim["metadata"]["name"] for claim in pods["volumeClaimTemplates"]}
    assert mounts[state] in claims - {mounts["/traces"]}
    assert {"name": mounts["/tmp"], "emptyDir": {}} in pods["template"]["spec"]["volumes"]


def test_both_containers_have_one_key_for_steps_but_not_under_locked_flags(variant, containers):
    engines, proxys = (variables(each).get("EVERYTOKEN_STEPS_KEY") for each in containers.values())
    assert engines == proxys and bool(engines) == (variant != "dcu")


def test_both_containers_read_the_config_map_in_which_the_manual_sets_the_gap(containers):
    manual = (ROOT / "docs/scaling.md").read_text()
    (name,) = re.findall(r"create configmap (\S+) .*EVERYTOKEN_MAX_GAP", manual)
    for container in containers.values():
        assert {"configMapRef": {"name": name, "optional": True}} in container["envFrom"]
        assert "EVERYTOKEN_MAX_GAP" not in variables(container)


def test_no_client_in_the_cluster_reaches_the_metrics_port(resources, template):
    (policy,) = (each["spec"] for each in resources if each["kind"] == "NetworkPolicy")
    assert policy["podSelector"]["matchLabels"] == template["metadata"]["labels"]
    is_open = {p["port"]: "from" not in rule for rule in policy["ingress"] for p in rule["ports"]}
    assert is_open == {"http": True, "metrics": False}


def test_the_service_sets_none_of_the_proxys_variables(template):
    assert template["spec"]["enableServiceLinks"] is False


def test_the_engine_outlives_the_drain(template, containers):
    wait_s = {
        name: int(each["lifecycle"]["preStop"]["exec"]["command"][1])
        for name, each in containers.items()
    }
    drained_s = wait_s["proxy"] + int(variables(containers["proxy"])["EVERYTOKEN_DRAIN_TIMEOUT"])
    assert drained_s < wait_s["engine"] < template["spec"]["terminationGracePeriodSeconds"]


def test_each_variant_serves_what_its_compose_twin_does(variant, containers):
    services = compose_services(None if variant == "base" else variant, DCU_IMAGE="vendor")
    model, _, _, _, _, *flags = services["engine"]["command"]
    ours, _, _, *our_flags = containers["engine"]["args"]
    assert [ours, *(part for flag in our_flags for part in flag.split("=", 1))] == [model, *flags]
    for name, container in containers.items():
        assert container["image"] == services[name]["image"]
        ours = ("EVERYTOKEN_KERNELS", "EVERYTOKEN_SLO_TTFT", "EVERYTOKEN_SLO_TPOT")
        for variable in (*ours, "VLLM_USE_NN"):
            assert variables(container).get(variable) == services[name]["environment"].get(variable)


def test_the_pod_monitor_has_the_jobs_of_the_prometheus_config(template, containers):
    monitor = yaml.safe_load((FOLDER / "podmonitor.yaml").read_text())["spec"]
    config = yaml.safe_load((ROOT / "deploy/prometheus/prometheus.yml").read_text())
    assert monitor["selector"]["matchLabels"] == template["metadata"]["labels"]
    assert {
        each["relabelings"][0]["replacement"]: each["path"]
        for each in monitor["podMetricsEndpoints"]
    } == {job["job_name"]: job.get("metrics_path", "/metrics") for job in config["scrape_configs"]}
    ports = {each["name"]: str(each["containerPort"]) for each in containers["proxy"]["ports"]}
    scraped = [ports[each["port"]] for each in monitor["podMetricsEndpoints"]]
    assert scraped == [variables(containers["proxy"])["EVERYTOKEN_METRICS_PORT"], "8000"]


@pytest.mark.slow
def test_the_sidecar_is_alive_before_its_engine_and_ready_with_it(containers, tmp_path):
    sidecar, port = containers["proxy"], free_port()
    live, ready = (
        f"http://127.0.0.1:{port}{sidecar[probe]['httpGet']['path']}"
        for probe in ("livenessProbe", "readinessProbe")
    )
    with FakeEngine() as engine, httpx.Client(trust_env=False, timeout=60) as client:
        engine.stop()
        env = variables(sidecar) | {
            "EVERYTOKEN_UPSTREAM": engine.url,
            "EVERYTOKEN_TRACE_DIR": str(tmp_path / "traces"),
            "EVERYTOKEN_PORT": str(port),
            "EVERYTOKEN_ADMIN_PORT": "0",
            "EVERYTOKEN_METRICS_HOST": "127.0.0.1",
            "EVERYTOKEN_METRICS_PORT": "0",
            "EVERYTOKEN_STEPS_KEY": "the pod's uid",
            "EVERYTOKEN_MAX_GAP": "0.06",
            "XDG_STATE_HOME": str(tmp_path / "state"),
        }
        with server([VENV_BIN / "everytoken", *sidecar["args"]], live, tmp_path / "log", env=env):
            assert client.get(ready).status_code == 503
            engine.start()
            eventually(lambda: client.get(ready).is_success, "readiness")
            limit = f'{{metric="tpot"}} {env["EVERYTOKEN_SLO_TPOT"]}'
            assert limit in client.get(f"http://127.0.0.1:{port}/metrics").text


def test_the_manuals_example_names_the_images_and_the_replicas(tmp_path):
    manual = (ROOT / "docs/scaling.md").read_text()
    (example,) = re.findall(r"```yaml\n(resources:.*?)```", manual, re.S)
    shutil.copytree(FOLDER, tmp_path / "deploy/kubernetes")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/kustomization.yaml").write_text(example)
    built = yaml.safe_load_all(output(program("kubectl"), "kustomize", tmp_path / "mine"))
    (pods,) = (each["spec"] for each in built if each["kind"] == "StatefulSet")
    images = {each["image"] for each in pods["template"]["spec"]["containers"]}
    assert images == {f"registry.example/everytoken-{each}:1" for each in ("engine", "proxy")}
    assert pods["replicas"] == 4
