"""What one client can learn of another, and what clients' text can do to a log."""

import json
import logging

import httpx
import pytest

from everytoken.errors import UserError
from everytoken.export.safe_text import SafeFormatter
from everytoken.relay.identity import parse_labels
from everytoken.relay.settings import parse_upstream
from tests.proxy.rig import eventually
from tests.support.proxy import proxy_in_a_thread
from tests.support.real_engine import free_port

ANN = "ann@example.com"


async def test_only_the_operators_ports_name_a_tenant(new_rig):
    rig = await new_rig("--tenant", "user", "--metrics-port", 0, "--root-path", "/llm")
    await rig.record(await rig.post(user=ANN))
    rig.engine.handler = lambda call: call.reply(b"vllm:up 1\n")
    for prefix in ("", "/llm", "/sessions/s"):
        for path in ("/metrics/engine", "/api/requests", "/readyz", "/metrics"):
            text = (await rig.client.get(prefix + path)).text
            assert ANN not in text and "everytoken_tenant" not in text
        assert "everytoken_requests_total" in text
    for url in (rig.proxy.metrics_url, f"{rig.proxy.admin_url}/metrics"):
        accept = {"accept": "application/openmetrics-text; version=1.0.0"}
        text = (await rig.client.get(url, headers=accept)).text
        assert ANN in text and "everytoken_requests_total" in text and text.count("# EOF") == 1
    for path in ("/", "/api/requests", "/v1/models", "/metrics/engine", "/docs"):
        url = httpx.URL(rig.proxy.metrics_url).copy_with(path=path)
        assert (await rig.client.get(url)).status_code == 404


async def test_without_the_inspector_the_admin_port_has_only_metrics(new_rig):
    rig = await new_rig("--tenant", "user", "--no-inspector")
    await rig.record(await rig.post(user=ANN))
    assert rig.proxy.admin_url == "off" and rig.metric("tenant_requests_total", tenant=ANN) == 1
    url = httpx.URL(rig.proxy.metrics_url).copy_with(path="/api/requests")
    assert (await rig.client.get(url)).status_code == 404


async def test_no_name_passes_for_a_shared_label(new_rig):
    rig = await new_rig("--tenant", "user")
    for name in ("(other)", "\\(other)", "(none)", "a\x9bb"):
        await rig.record(await rig.post(user=name))
    served = {
        sample.labels["tenant"]: sample.value
        for sample in rig.proxy.samples()
        if sample.name == "everytoken_tenant_requests_total" and sample.value
    }
    assert served == {"\\(other)": 1, "\\\\(other)": 1, "\\(none)": 1, "a\\u009bb": 1}


async def test_the_log_shows_clients_text_and_no_terminal_obeys_it(new_rig):
    name = "é中\x1b[2J\x7f\x9b2J\u202e\u2028\u2066\U000e0041"
    rig = await new_rig("--tenant", "user")
    await rig.post(user=name)
    await rig.post("/v1/%C2%9B%E2%80%AE?api_key=HUSH")
    await eventually(lambda: rig.proxy.log().count('"request_id"') == 2)
    log = rig.proxy.log()
    asked, other = (json.loads(line) for line in log.split("\n") if line.startswith("{"))
    assert (asked["tenant"], other["path"]) == (name, "/v1/\x9b\u202e")
    assert log.replace("\n", "").isprintable() and "é中" in log and "HUSH" not in log


async def test_a_url_given_as_a_name_loses_its_credentials(new_rig):
    url = "https://ann:HUSH@example.com/a?sig=HUSH#HUSH"
    rig = await new_rig("--tenant", "user")
    record = await rig.record(await rig.post(headers={"x-session-id": url}, user=url))
    assert record["tenant"] == record["session"] == "https://example.com/a"
    assert parse_labels([f"from={url}"]) == {"from": "https://example.com/a"}


def test_a_key_in_the_engines_path_reaches_neither_the_log_nor_a_client():
    with proxy_in_a_thread(f"http://127.0.0.1:{free_port()}/HUSH/v1") as proxy:
        reply = httpx.get(f"{proxy.url}/v1/models", trust_env=False)
        assert reply.status_code == 502 and "HUSH" not in reply.text + proxy.log()


@pytest.mark.parametrize(
    "url", ["http://a:HUSH@h", "http://h?key=HUSH", "http://h/#HUSH", "http://a:HUSH/"]
)
def test_a_refused_upstream_is_not_quoted(url):
    with pytest.raises(UserError, match="--upstream") as refusal:
        parse_upstream(url)
    assert "HUSH" not in str(refusal.value)


def test_a_librarys_warning_is_cleaned():
    message = "no answer from http://a:b@c@host/x\nwith url: /v1/traces?key=k (why? \x9b)"
    line = SafeFormatter().format(logging.makeLogRecord({"msg": message}))
    assert line == "no answer from http://host/x\nwith url: /v1/traces (why? \\u009b)"
