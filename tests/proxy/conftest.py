"""The real proxy before a scripted engine, with a client."""

import contextlib

import pytest
from hypothesis import HealthCheck, settings

from tests.proxy.rig import Rig, pair
from tests.support.fake_engine import say_hi

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


@pytest.fixture(scope="module")
def shared_pair():
    with pair() as running:
        yield running


@pytest.fixture
async def rig(shared_pair):
    """The module's proxy, with default settings. Its metrics count from the test's start."""
    engine, _, _ = shared_pair
    engine.handler = say_hi
    engine.calls.clear()
    async with Rig(*shared_pair) as running:
        yield running


@pytest.fixture
async def new_rig():
    """Starts a proxy of the test's own: `await new_rig(*flags, env=, process=, **of_engine)`."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(*flags, **options):
            running = stack.enter_context(pair(*flags, **options))
            return await stack.enter_async_context(Rig(*running))

        yield start
