import pytest

from tests.deploy import dockerfile
from tests.deploy.programs import compose_services, output

pytestmark = pytest.mark.slow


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
