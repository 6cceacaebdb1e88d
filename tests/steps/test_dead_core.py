"""A poll that is open when the engine's core dies must not keep vLLM's server alive."""

import asyncio

import pytest

from everytoken_engine.scheduling.route import unless_dead


async def test_a_slow_step_is_waited_for():
    assert await unless_dead(asyncio.sleep(0.3, "frames"), is_dead=lambda: False) == "frames"


async def test_a_call_to_a_dead_core_ends():
    never = asyncio.get_running_loop().create_future()
    with pytest.raises(ConnectionError):
        await unless_dead(never, is_dead=lambda: True)
    assert never.cancelled()
