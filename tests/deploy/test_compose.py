import re
import subprocess
from urllib.parse import urlsplit

import pytest
import typer
import yaml

from everytoken.cli.main import app_of
from tests.deploy.programs import ROOT, compose_command, compose_services
from tests.support.command import everytoken

DCU_IMAGE = "vendor.example/vllm:0.18.1"


@pytest.fixture(scope="module", params=[None, "nvidia", "dcu"])
def services(request):
    return compose_services(request.param, DCU_IMAGE=DCU_IMAGE)


def test_every_overlay_is_tested():
    overlays = {path.name for path in ROOT.glob("compose.*.yaml")} - {"compose.override.yaml"}
    assert overlays == {"compose.nvidia.yaml", "compose.dcu.yaml"}


def test_every_service_has_a_health_check(services):
    checked = {name for name, service in services.items() if service["healthcheck"]["test"]}
    assert checked == {"engine", "proxy", "prometheus", "grafana"}


def test_ports_are_on_loopback_and_only_the_proxy_reaches_the_engine(services):
    assert "ports" not in services["engine"]
    addresses = {port["host_ip"] for each in services.values() for port in each.get("ports", [])}
    assert addresses == {"127.0.0.1"}
    networks = services["engine"]["networks"].keys()
    neighbours = {name for name, each in services.items() if networks & each["networks"].keys()}
    assert neighbours == {"engine", "proxy"}


def test_images_are_pinned(services):
    images = [service["image"] for service in services.values() if "build" not in service]
    for path in ROOT.glob("docker/*.Dockerfile"):
        images += re.findall(r"^(?:FROM |ARG BASE_IMAGE=)([^$\s]+)", path.read_text(), re.M)
    assert len(images) > 4
    assert [image for image in images if not re.search(r":v?\d+\.\d+\.\d+", image)] == []


def test_every_variable_of_the_proxy_is_one_of_its_options(services):
    parameters = typer.main.get_command(app_of("serve")).params
    options = {f"EVERYTOKEN_{each.name.upper()}" for each in parameters}
    ours = {name for name in services["proxy"]["environment"] if name.startswith("EVERYTOKEN_")}
    assert len(ours) > 4
    assert ours - options == {"EVERYTOKEN_SECRET", "EVERYTOKEN_STEPS_KEY"}


def test_both_sides_have_one_key_for_steps_but_not_under_locked_flags(services):
    (key,) = {services[name]["environment"]["EVERYTOKEN_STEPS_KEY"] for name in ("engine", "proxy")}
    assert (key == "off") == services["engine"]["image"].endswith("dcu")


def test_both_sides_get_one_gap():
    services = compose_services(EVERYTOKEN_MAX_GAP="0.06", EVERYTOKEN_TENANT_WEIGHT="a=2")
    engine, proxy = (services[name]["environment"] for name in ("engine", "proxy"))
    assert engine["EVERYTOKEN_MAX_GAP"] == proxy["EVERYTOKEN_MAX_GAP"] == "0.06"
    assert proxy["EVERYTOKEN_TENANT_WEIGHT"] == "a=2"


def test_builds_name_real_stages(services):
    build = services["engine"]["build"]
    assert f" AS {build['target']}\n" in (ROOT / build["dockerfile"]).read_text()


def test_the_default_needs_no_accelerator_and_keeps_models():
    engine = compose_services()["engine"]
    assert not {"deploy", "devices"} & engine.keys()
    (models,) = (v for v in engine["volumes"] if v["target"] == engine["environment"]["HF_HOME"])
    assert models["type"] == "volume"


def test_variables_reach_the_engine():
    engine = compose_services(
        ENGINE_MODELS_DIR="/data/models",
        ENGINE_MODEL="/models/mine",
        ENGINE_FLAGS="--max-model-len 512 -cc '{\"mode\": 0}'",
    )["engine"]
    assert engine["command"][0] == "/models/mine"
    assert engine["command"][-4:] == ["--max-model-len", "512", "-cc", '{"mode": 0}']
    assert ("/data/models", "/models") in {(v["source"], v["target"]) for v in engine["volumes"]}


def test_the_dcu_overlay_has_the_devices_the_plugin_and_the_locked_flags():
    engine = compose_services("dcu", DCU_IMAGE=DCU_IMAGE)["engine"]
    assert engine["build"]["args"] == {"BASE_IMAGE": DCU_IMAGE}
    assert engine["environment"]["VLLM_USE_NN"] == "0"
    assert {d["source"] for d in engine["devices"]} == {"/dev/kfd", "/dev/mkfd", "/dev/dri"}
    assert any(v["source"] == "/opt/hyhal" and v["read_only"] for v in engine["volumes"])
    assert (engine["group_add"], engine["ipc"]) == (["video"], "host")
    assert engine["environment"]["EVERYTOKEN_KERNELS"] == "auto"
    assert everytoken("check", "--", *engine["command"]).code == 0


def test_the_dcu_overlay_asks_for_the_vendors_image():
    done = subprocess.run(compose_command("dcu"), env={}, capture_output=True, text=True)
    assert done.returncode != 0
    assert "DCU_IMAGE" in done.stderr


def test_grafana_finds_the_dashboard_and_prometheus_and_prometheus_the_proxy():
    services = compose_services()

    def mounted(service, path):
        (volume,) = (v for v in services[service]["volumes"] if path.startswith(v["target"]))
        return ROOT / path.replace(volume["target"], volume["source"], 1)

    def provisioned(kind):
        (path,) = mounted("grafana", f"/etc/grafana/provisioning/{kind}").iterdir()
        return yaml.safe_load(path.read_text())

    def listens(address):
        name, port = address.split(":")
        return int(port) in {each["target"] for each in services[name]["ports"]}

    (provider,) = provisioned("dashboards")["providers"]
    home = services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    dashboards = list(mounted("grafana", provider["options"]["path"]).glob("*.json"))
    assert dashboards == [mounted("grafana", home)]

    (source,) = provisioned("datasources")["datasources"]
    config = yaml.safe_load(mounted("prometheus", "/etc/prometheus/prometheus.yml").read_text())
    assert listens(urlsplit(source["url"]).netloc)
    assert source["jsonData"]["timeInterval"] == config["global"]["scrape_interval"]
    for job in config["scrape_configs"]:
        (proxy,) = job["static_configs"]
        assert listens(proxy["targets"][0])
    port = services["proxy"]["environment"]["EVERYTOKEN_METRICS_PORT"]
    assert proxy["labels"] == {"__metrics_address": f"proxy:{port}"}
