"""The relay benchmark's rig still drives each proxy. No speed is judged here."""

import shutil

import pytest

from benchmarks.relay import measure, servers
from benchmarks.relay.client import RigError
from benchmarks.relay.script import Script

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["everytoken", "nginx", "router"])
def test_each_measurement_gives_a_figure(name):
    if name == "nginx" and not (shutil.which("nginx") or shutil.which("/usr/sbin/nginx")):
        pytest.skip("needs nginx")

    async def figures(rig):
        proxy = await (await getattr(rig, name)()).warm()
        return [
            await measure.kb_per_stream(proxy, 128, prompt_bytes=1000),
            await measure.cpu_us_per_chunk(proxy, 4, tokens=5, chunk_tokens=3),
            await measure.steady_cpu_us_per_chunk(proxy, 4, seconds=0.5),
            await measure.delivered_percent(proxy, 4, seconds=1),
            *await measure.ttft_ms([proxy], 128 * 1024, count=3),
        ]

    assert min(servers.run(figures)) > 0


def test_a_broken_stream_gives_no_figure():
    async def broken(rig):
        script = Script(tokens=8, fault="cut", fault_after=4)
        async with measure.streams(rig.engine, script.request(), 1) as replies:
            await replies[0].wait()
            measure.check(rig.engine, script, replies, whole=True)

    with pytest.raises(RigError, match="broke a stream"):
        servers.run(broken)
