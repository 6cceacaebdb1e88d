"""`everytoken inspect`"""

import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
from msgspec.structs import replace
from playwright.async_api import expect

from tests.explain.scheduler import EPOCH, Sent, serve, streams, write
from tests.inspector.browsing import ROWS, TOKENS
from tests.inspector.fakes import saved_run
from tests.support.command import everytoken

RELEASED = Path(__file__).parents[1] / "traces/schema-1.jsonl"


@pytest.fixture
def run(tmp_path):
    sent = [*streams(tenant="b"), Sent("long", 3, 20_000, tenant="a"), Sent("late", 90, tenant="b")]
    *traces, late = serve(sent)
    late.choices[0].token_ids = [7] * 5
    return write(tmp_path / "run", [*traces, replace(late, outcome="timeout")])


@pytest.fixture
def opened():
    with ExitStack() as stack:

        def open_file(file, tokenizer=None, **selection):
            run = stack.enter_context(saved_run(file, tokenizer, **selection))
            transport = httpx.ASGITransport(run.app)
            return httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1")

        yield open_file


async def test_the_pages_filters_are_applied(run, opened):
    client = opened(run / "traces.jsonl")

    async def listed(**params):
        reply = (await client.get("/api/requests", params=params)).json()
        return reply["rows"][0]["id"], reply["matching"]

    assert await listed() == ("late", 5)
    assert await listed(order="ttft") == ("long", 5)
    assert await listed(tenant="a") == ("long", 1)
    assert await listed(outcome="not ok", order="duration") == ("late", 1)
    assert await listed(since=EPOCH + 0.05, until=EPOCH + 1) == ("stream-2", 2)
    for query in ("since=noon", "since=nan", "until=1e99", "skip=-1", f"search={'a' * 501}"):
        assert (await client.get(f"/api/requests?{query}")).status_code == 400


async def test_it_tells_the_story_that_explain_tells(run, opened):
    client = opened(run / "traces.jsonl", tenants=frozenset("b"))
    (said,) = everytoken("explain", run, "--request", "stream-0", "--json").json["requests"]
    assert (await client.get("/api/story?request=stream-0")).json()["request"] == said
    assert (await client.get("/api/timeline?request=long")).json()["tenant"] == "a"
    assert "request none" in (await client.get("/api/timeline?request=none")).json()["detail"]


async def test_the_first_releases_traces_open_with_a_tokenizer(opened):
    class Letters:
        def decode(self, ids):
            return "".join(map(chr, ids))

    client = opened(RELEASED, Letters())
    listed = (await client.get("/api/requests")).json()["rows"]
    assert len(listed) == 7
    for each in listed:
        assert (await client.get("/api/story", params={"request": each["id"]})).status_code == 200
    assert (await client.get("/api/period")).json()["ran"] == 7
    assert (await client.post("/api/names", json=[[65], [66, 67]])).json() == ["A", "BC"]


async def test_it_tells_of_deleted_steps_as_explain_does(tmp_path, opened):
    run = write(tmp_path, serve([Sent("one", 0)]), [])
    (warning,) = (await opened(run).get("/api/period")).json()["warnings"]
    assert "steps of 1 traced request(s)" in warning
    assert everytoken("explain", run, "--json").json["warnings"] == [warning]


def test_mistakes_are_named(run, tmp_path):
    everytoken("inspect", tmp_path / "none").refused("no such file")
    everytoken("inspect", run, "--port", 0, "--tenant", "c").refused("'a', 'b'")


@pytest.mark.slow
async def test_the_command_serves_the_page(page, run):
    command = [sys.executable, "-m", "everytoken", "inspect", run, "--port", "0", "--tenant", "b"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            banner = process.stdout.readline()
            assert "with 4 requests of tenant 'b'" in banner
            await page.goto(re.search(r"http://\S+", banner)[0])
            await expect(page.locator("#status")).to_have_text("Saved traces")
            await expect(page.locator(ROWS)).to_have_count(4)
            await page.locator(ROWS).first.click()
            await expect(page.locator(TOKENS)).to_have_text(["7"] * 5)
            await expect(page.locator("#notes")).to_contain_text("--tokenizer")

            await expect(page.get_by_label("Plain text")).to_be_disabled()

            await page.fill("#until", "13:30:30")
            await expect(page.locator(ROWS)).to_have_count(3)
            await page.locator(ROWS).first.click()
            await page.locator("#lanes .culprit a").click()
            await expect(page.locator("#request-facts")).to_contain_text("tenant\u00a0a")
        finally:
            process.terminate()
