"""Prefixes, Unix sockets, the engine's metrics, browsers, Codex, and models that come and go."""

import asyncio
import tempfile

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families as open_metrics

from everytoken.errors import UserError
from everytoken.relay.routes import Routes
from everytoken.wire.request import CHAT, COMPLETIONS, RESPONSES
from tests.proxy.rig import Rig, eventually, pair, raw_request
from tests.support.fake_engine import DONE, FakeEngine, role, token


async def test_under_a_root_path_everything_is_served_and_measured(new_rig):
    rig = await new_rig("--root-path", "/llm/a/", "--tenant", "user")
    for prefix in ("", "/llm/a", "/llm/a/sessions/s"):
        assert (await rig.record(await rig.post(prefix + CHAT)))["endpoint"] == CHAT
    assert {call.target for call in rig.engine.calls} == {CHAT}
    statuses = {
        "/llm/a/metrics": 200,
        "/llm/a/readyz": 200,
        "/llm/a/sleep": 404,
        "/llm/ab/livez": 404,
    }
    assert {path: (await rig.client.get(path)).status_code for path in statuses} == statuses
    assert await rig.status_of(raw_request(b"", "/llm/a/v1/../sleep")) == 404
    location = f"location: {rig.engine.url}/v1/models"
    rig.engine.handler = lambda call: call.reply(status=307, headers=[location])
    assert (await rig.client.get("/llm/a/v1/models/")).headers["location"] == "/llm/a/v1/models"


@pytest.mark.parametrize("root_path", ["/v1", "/a/../b", "http://host/llm", "/a b"])
def test_a_bad_root_path_is_refused(root_path):
    with pytest.raises(UserError, match="--root-path"):
        Routes(root_path=root_path)


async def test_an_engine_on_a_unix_socket(new_rig):
    with tempfile.TemporaryDirectory() as folder:  # pytest's own has too long a path
        rig = await new_rig(socket_path=f"{folder}/engine.sock")
        assert (await rig.record(await rig.post()))["output_tokens"] == 2
        rig.engine.stop()
        assert f"unix://{folder}/engine.sock" in (await rig.post()).json()["error"]["message"]


ENGINES_METRICS = b"""# HELP process_open_fds Open.
# TYPE process_open_fds gauge
process_open_fds 123456.0
# TYPE vllm:spec_decode_num_drafts_total counter
vllm:spec_decode_num_drafts_total{engine="0"} 7.0"""


async def test_the_engines_metrics_are_appended_without_a_name_twice(new_rig):
    rig = await new_rig(
        "--engine-metrics",
        handler=lambda call: call.reply(ENGINES_METRICS, content_type="text/plain"),
    )
    response = await rig.client.get("/metrics", headers={"accept": "application/openmetrics-text"})
    assert response.headers["content-type"].startswith("text/plain")
    assert response.text.endswith('vllm:spec_decode_num_drafts_total{engine="0"} 7.0\n')
    assert response.text.count("# TYPE process_open_fds") == 1 and "123456" not in response.text
    rig.engine.stop()
    assert "everytoken_engine_up" in (await rig.client.get("/metrics")).text


async def test_a_scrape_made_in_steps_is_valid_open_metrics(rig):
    for path in (CHAT, COMPLETIONS):
        await rig.post(path)
    response = await rig.client.get("/metrics", headers={"accept": "application/openmetrics-text"})
    families = {family.name: family for family in open_metrics(response.text)}
    samples = families["everytoken_request_duration_seconds"].samples
    assert {CHAT, COMPLETIONS} <= {sample.labels["endpoint"] for sample in samples}


async def test_codexs_probe_for_a_websocket_gets_426(rig):
    probe = raw_request(b"", RESPONSES, "GET", ["connection: Upgrade", "upgrade: websocket"])
    assert await rig.status_of(probe) == 426 and not rig.engine.calls


@pytest.mark.parametrize(("version", "status"), [("0.18.1", 404), ("0.35.0", 200)])
@pytest.mark.parametrize("models", [["m"], None], ids=["listed", "behind a key"])
async def test_further_routes_are_forwarded_only_where_the_key_guards_them(version, status, models):
    with FakeEngine(lambda call: call.reply({}), models=models) as engine:
        engine.version = version
        with pair(engine=engine) as running:
            async with Rig(*running) as rig:
                record = await rig.record(await rig.post(stream=False))
                assert record["engine"]["version"] == version
                for path in ("/v2/embed", "/inference/v1/generate", "/cohere/v2/chat"):
                    assert (await rig.client.post(path)).status_code == status
                assert (await rig.client.post("/update_weights")).status_code == 404


@pytest.mark.parametrize("allowed", ["*", "http://app.test"])
async def test_a_browser_can_read_our_errors_where_it_can_read_the_engines_answers(
    new_rig, allowed
):
    header = [f"access-control-allow-origin: {allowed}"]
    rig = await new_rig(handler=lambda call: call.reply({}, headers=header))
    await rig.post(headers={"origin": "http://app.test"}, stream=False)
    rig.engine.stop()
    for origin in ("http://app.test", "http://other.test"):
        may_read = allowed in ("*", origin)
        response = await rig.post(headers={"origin": origin})
        assert response.status_code == 502
        assert response.headers.get("access-control-allow-origin") == (origin if may_read else None)
        asked = {"origin": origin, "access-control-request-method": "POST"}
        assert (await rig.client.options(CHAT, headers=asked)).status_code == (
            204 if may_read else 502
        )


async def test_a_probe_shows_that_any_origin_is_allowed(new_rig):
    rig = await new_rig()
    rig.engine.own_headers = ["access-control-allow-origin: *"]
    await rig.client.get("/readyz")
    rig.engine.stop()
    response = await rig.post(headers={"origin": "http://app.test"})
    assert response.headers["access-control-allow-origin"] == "http://app.test"


@pytest.mark.slow
async def test_models_that_come_and_go_have_their_labels_and_leave_no_series_for_ever(new_rig):
    async def handler(call):
        model = call.json["model"]
        await call.stream(role(model=model), token("a", finish="stop", model=model), DONE)

    rig = await new_rig(handler=handler)
    names = [f"step-{step}" for step in range(270)]
    for name in names:
        rig.engine.models = ("m", name)
        await rig.post(model=name)
        while name not in rig.engine.listed:
            await asyncio.sleep(0.001)
    await eventually(lambda: len(rig.records()) == len(names))
    assert [record["model"] for record in rig.records()] == names
    models = {sample.labels.get("model") for sample in rig.proxy.samples()}
    assert {"m", names[-1], names[-60]} <= models and len(models) < 70


async def test_of_two_upstreams_the_last_counts_with_a_warning(new_rig):
    with FakeEngine() as last:
        rig = await new_rig("--upstream", last.url)
        assert (await rig.post()).is_success and last.calls
    assert f"only the last --upstream counts: {last.url}" in rig.proxy.log()
