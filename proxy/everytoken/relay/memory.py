"""Keeps the collector's pauses short, and gives memory back after a burst."""

import asyncio
import gc
import sys
from collections.abc import Callable

from everytoken.allocator import give_back, trim
from everytoken.relay.budget import Budget

_LOOK_S = 1.0
_NEVER = 1 << 30
# A full collection visits every open stream's objects, and takes 50 ms with 5,000 of them.
_FEW_CONNECTIONS = 500
_YOUNG_COLLECTIONS = 10
_BURST_BYTES = 8 << 20


def tune_process() -> None:
    sys.setswitchinterval(0.001)  # how long a writer's thread may delay a token
    gc.collect()
    gc.freeze()  # later collections skip the imported modules
    gc.set_threshold(*gc.get_threshold()[:2], _NEVER)
    give_back(blocks_from_bytes=1 << 20, spare_from_bytes=4 << 20)


async def keep_tidy(budget: Budget, count_connections: Callable[[], int]) -> None:
    """Runs for ever. The relay makes no cycles, so a full collection can wait for a quiet time."""
    most_connections = blocks_each = 0
    while True:
        await asyncio.sleep(_LOOK_S)
        connections = count_connections()
        most_connections = max(most_connections, connections)
        if connections <= _FEW_CONNECTIONS:
            blocks_each = 0
            if gc.get_count()[2] > _YOUNG_COLLECTIONS:
                gc.collect()
        elif gc.get_count()[2] > _YOUNG_COLLECTIONS:  # never quiet: only if garbage piles up
            blocks = sys.getallocatedblocks() // connections
            if blocks > 3 * (blocks_each := blocks_each or blocks):
                gc.collect()
                blocks_each = 0
        has_ebbed = budget.peak_bytes - budget.used_bytes > max(_BURST_BYTES, budget.used_bytes)
        if has_ebbed or most_connections > 2 * connections + _FEW_CONNECTIONS:
            budget.peak_bytes = most_connections = 0
            await asyncio.to_thread(trim)
