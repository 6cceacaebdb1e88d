"""Which paths and headers cross the proxy, and what must never reach a log or a label."""

import asyncio
import json
import ssl

import pytest
import trustme

from everytoken.wire.request import CHAT
from tests.proxy.rig import ASK, eventually, raw_request
from tests.support.fake_engine import DONE, role, token


async def echo(call):
    await call.reply({"method": call.method, "target": call.target, "body": call.body.decode()})


@pytest.mark.parametrize(
    ("method", "target"),
    [
        *(("GET", path) for path in ("/health", "/ping", "/version", "/v1/models?a=%20&b")),
        *(("POST", path) for path in ("/tokenize", "/detokenize", "/v1/embeddings")),
        ("GET", "/v1/models/org%2Fname"),
        ("DELETE", "/v1/responses/r1"),
        ("OPTIONS", CHAT),
    ],
)
async def test_other_routes_pass_through(rig, method, target):
    rig.engine.handler = echo
    body = '{"a": 1}' if method == "POST" else ""
    response = await rig.client.request(method, target, content=body)
    assert response.json() == {"method": method, "target": target, "body": body}


async def test_answers_without_a_body_leave_the_connection_usable(rig):
    rig.engine.handler = lambda call: call.reply(b"12345")
    assert (await rig.client.head("/health")).headers["content-length"] == "5"
    rig.engine.handler = lambda call: call.raw(b"HTTP/1.1 204 No Content\r\n\r\n")
    assert (await rig.client.get("/ping")).status_code == 204
    rig.engine.handler = echo
    assert (await rig.client.get("/ping")).json()["target"] == "/ping"


TRICKS = r"""
/ /sleep /reset_prefix_cache /invocations /docs /v1 /v1x /V1/models /health/ /healthz
/v1/../sleep /v1/%2e%2e/sleep /v1/..%2fsleep /v1/%252e%252e/sleep /v1/a/../../sleep
/v1/./../sleep /v1/..;/sleep /v1/..\sleep /v1/%5c..%5csleep //v1/models /v1//sleep
/%76%31/models /v1/.. /health/../sleep /health%2f..%2fsleep /v1/%00/../sleep /v1/%0d%0a
/sleep?/v1/ /sleep#/v1/ * http://127.0.0.1/sleep /api/requests
"""


async def test_no_path_trick_reaches_the_engine(rig):
    for target in TRICKS.split():
        assert await rig.status_of(raw_request(b"", target)) in (400, 404), target
    assert not rig.engine.calls
    assert "--forward" in (await rig.client.get("/sleep")).json()["error"]["message"]


async def test_a_request_inside_a_body_stays_a_body(rig):
    rig.engine.handler = echo
    inner = raw_request(b"", "/sleep")
    headers = ["connection: content-length"]
    assert await rig.status_of(raw_request(inner, "/v1/models", "GET", headers)) == 200
    assert [(call.target, call.body) for call in rig.engine.calls] == [("/v1/models", inner)]


async def test_the_operator_can_list_more_paths(new_rig):
    rig = await new_rig("--forward", "/score", "--forward", "/rerank/*", handler=echo)
    for path, status in {"/score": 200, "/rerank/a": 200, "/score/a": 404, "/rerank": 404}.items():
        assert (await rig.client.post(path)).status_code == status


@pytest.mark.parametrize(("suffix", "prefix"), [("/", ""), ("/v1/", ""), ("/llm/v1", "/llm")])
async def test_the_upstream_url_may_have_a_path(new_rig, suffix, prefix):
    rig = await new_rig(suffix=suffix)
    await rig.post()
    assert rig.engine.calls[0].target == prefix + CHAT


async def test_headers_go_both_ways_less_hop_by_hop_ones(rig):
    async def handler(call):
        hops = ["connection: x-engine-hop", "x-engine-hop: 1", "keep-alive: timeout=5"]
        await call.start(headers=["set-cookie: a=1", "set-cookie: b=2", "server: vllm", *hops])
        await call.send(token("a", finish="stop"), DONE)
        await call.end()

    rig.engine.handler = handler
    kept = {"authorization": "Bearer key", "x-api-key": "key", "x-tenant": "a, b"}
    hops = {"connection": "x-hop", "x-hop": "1", "te": "trailers", "proxy-authorization": "p"}
    response = await rig.post(headers=kept | hops)
    (call,) = rig.engine.calls
    assert kept.items() <= call.headers.items() and not hops.keys() & call.headers.keys()
    assert call.headers["host"] == f"127.0.0.1:{rig.engine.port}"
    assert response.headers.get_list("set-cookie") == ["a=1", "b=2"]
    assert response.headers["server"] == "vllm"
    assert not {"x-engine-hop", "keep-alive"} & response.headers.keys()


async def test_a_client_that_expects_100_continue(rig):
    request = raw_request(headers=["expect: 100-continue"])
    head, gap, body = request.partition(b"\r\n\r\n")
    reader, writer = await rig.connect(head + gap)
    assert (await reader.readuntil(gap)).startswith(b"HTTP/1.1 100")
    writer.write(body)
    assert (await reader.readuntil(DONE)).startswith(b"HTTP/1.1 200")


async def test_an_http_1_0_client_gets_no_chunked_framing(rig):
    """nginx speaks 1.0 to its upstreams unless told otherwise."""
    reader, _ = await rig.connect(raw_request().replace(b"HTTP/1.1", b"HTTP/1.0"))
    head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    assert b"chunked" not in head
    assert body == role(None) + token("Hi", None) + token("", None, "stop") + DONE


@pytest.mark.parametrize("body_is_late", [False, True])
async def test_an_offer_of_http_2_is_declined_and_the_body_kept(rig, body_is_late):
    offer = ["connection: Upgrade, HTTP2-Settings", "upgrade: h2c", "http2-settings: AAMAAABk"]
    request = raw_request(headers=offer)
    at = request.index(b"{") if body_is_late else len(request)
    reader, writer = await rig.connect()
    for _ in range(2):
        writer.write(request[:at])
        await asyncio.sleep(0.1)
        writer.write(request[at:])
        assert DONE in await reader.readuntil(b"\r\n0\r\n\r\n")
    assert rig.engine.calls[0].json == {**ASK, "return_token_ids": True}
    assert not {"upgrade", "http2-settings"} & rig.engine.calls[0].headers.keys()


async def test_the_proxy_opens_no_tunnel(rig):
    target = f"127.0.0.1:{rig.engine.port}"
    assert await rig.status_of(raw_request(b"", target, "CONNECT")) == 400


async def test_pipelined_requests_are_answered_in_turn(rig):
    reader, _ = await rig.connect(raw_request() * 3)
    for _ in range(3):
        assert (await reader.readuntil(b"\r\n0\r\n\r\n")).startswith(b"HTTP/1.1 200")
    assert rig.outcomes() == {"ok": 3}


async def test_a_redirect_leads_back_to_the_proxy(rig):
    location = f"location: {rig.engine.url}/v1/models"
    rig.engine.handler = lambda call: call.reply(status=307, headers=[location])
    assert (await rig.client.get("/v1/models/")).headers["location"] == "/v1/models"


async def test_the_engines_metrics_are_served_apart_from_ours(rig):
    rig.engine.handler = lambda call: call.reply(b"vllm:up 1\n", content_type="text/plain")
    assert (await rig.client.get("/metrics/engine")).text == "vllm:up 1\n"
    assert "vllm:up" not in (await rig.client.get("/metrics")).text


@pytest.mark.parametrize("trusted", [True, False])
async def test_an_https_engine_must_be_trusted(new_rig, tmp_path, trusted):
    authority = trustme.CA()
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    (authority if trusted else trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    rig = await new_rig(tls=tls, env={"SSL_CERT_FILE": str(tmp_path / "ca.pem")})
    for _ in range(2):
        response = await rig.post()
        assert ("data: [DONE]" if trusted else "certificate verify failed") in response.text
    assert rig.outcomes() == {"ok" if trusted else "engine_error": 2}


def log_lines(rig, request_id):
    lines = (json.loads(line) for line in rig.proxy.log().splitlines() if line.startswith("{"))
    return [line for line in lines if line["request_id"] == request_id]


@pytest.mark.parametrize("given", [None, "order-7"])
async def test_one_log_line_under_the_id_that_the_engine_got(rig, given):
    response = await rig.post(headers=given and {"x-request-id": given})
    request_id = response.headers["x-request-id"]
    assert request_id == (given or request_id) == rig.engine.calls[0].headers["x-request-id"]
    (line,) = await eventually(lambda: log_lines(rig, request_id))
    expected = {"path": CHAT, "status": 200, "outcome": "ok", "model": "m", "output_tokens": 2}
    assert expected.items() <= line.items()


async def test_keys_and_prompts_reach_no_log_label_or_trace(new_rig):
    async def handler(call):
        if call.json.get("fail"):
            return await call.reply({"error": {"message": call.body.decode()}}, 500)
        await call.stream(role(), token("SECRET"), b"data: SECRET\n\n", DONE)

    rig = await new_rig(handler=handler)
    headers = {"authorization": "Bearer SECRET", "x-api-key": "SECRET"}
    secrets = {"messages": [{"role": "user", "content": "SECRET"}], "model": "SECRET"}
    await rig.post(f"{CHAT}?key=SECRET", headers, **secrets)
    await rig.post("/tokenize?key=SECRET", headers, **secrets)
    response = await rig.post(CHAT, headers, fail=True, **secrets)
    await rig.record(response)
    await eventually(lambda: log_lines(rig, response.headers["x-request-id"]))
    metrics = (await rig.client.get("/metrics")).text
    log = rig.proxy.log().replace("EVERYTOKEN_SECRET", "")
    assert "SECRET" not in log + metrics + json.dumps(rig.records())


@pytest.mark.parametrize("models", [("m",), None], ids=["listed", "no list"])
async def test_no_client_can_grow_the_number_of_series(new_rig, models):
    async def parrot(call):  # as llama.cpp can, it repeats any model's name
        finish = {"index": 0, "delta": {"content": "a"}, "finish_reason": "stop"}
        await call.reply({"model": call.json["model"], "choices": [finish]})

    async def series_after(numbers):
        for number in numbers:
            for path in (CHAT, f"/v1/{number}", f"/{number}"):
                await rig.client.post(path, json={**ASK, "stream": False, "model": f"x{number}"})
        return {(s.name, *s.labels.values()) for s in rig.proxy.samples() if "lag" not in s.name}

    rig = await new_rig(handler=parrot, models=models, owner="llamacpp")
    assert await series_after(range(1)) == await series_after(range(1, 30))
