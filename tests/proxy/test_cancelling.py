"""Work that is cancelled ends, at whichever turn of the loop that happens."""

import asyncio

import httpx
import pytest

from everytoken.relay.pool import Pool
from everytoken.relay.settings import Settings, parse_upstream


@pytest.mark.parametrize("connection", [b"close", b"keep-alive"])
async def test_a_cancellation_that_meets_the_engines_answer_is_not_lost(connection):
    class Engine(asyncio.Protocol):
        def connection_made(self, transport):
            accepted.append(transport)
            self.send = transport.write

        def data_received(self, data):
            self.send(
                b"HTTP/1.1 200 OK\r\nconnection: %b\r\ncontent-length: 0\r\n\r\n" % connection
            )

    accepted, answers, turns = [], [], 0

    async def poll():
        while True:
            answers.append(await client.get("/"))

    async with await asyncio.get_running_loop().create_server(Engine, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        pool = Pool(parse_upstream(url), Settings())
        async with httpx.AsyncClient(transport=pool, base_url=url, trust_env=False) as client:
            while len(answers) < 3:
                answers.clear()
                polling, turns = asyncio.create_task(poll()), turns + 1
                for _ in range(turns):
                    await asyncio.sleep(0)
                polling.cancel()
                before = len(answers)
                while not polling.done() and len(answers) == before:
                    await asyncio.sleep(0)
                assert polling.cancelled(), f"it went on after turn {turns}"
            await client.get("/")  # by now the server has accepted every connection
        for transport in accepted:
            transport.close()
