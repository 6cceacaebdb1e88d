"""The limit on the bytes of all bodies together: requests, unstreamed answers and large events."""

import asyncio
import contextlib

from everytoken.relay.failure import RelayError

_SMALL_BYTES = 1 << 20
_LARGE_SHARE = 0.75  # the rest is kept for small bodies, so that uploads cannot starve them
_MAX_WAITING = 256  # each holds one read of its socket


class Budget:
    def __init__(self, limit_bytes: int, *, wait_s: float) -> None:
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        self.peak_bytes = 0  # since someone last set it to 0
        self._wait_s = wait_s
        self._large_bytes = 0
        self._waiting: dict[Claim, tuple[int, asyncio.Future[None]]] = {}  # oldest first

    async def grow(self, claim: "Claim", size: int) -> None:
        """Wait for room. A large claim never passes an earlier one."""
        size = min(size, self.limit_bytes)
        is_next = size <= _SMALL_BYTES or not self._waiting
        if size <= claim.bytes or (is_next and self._take(claim, size)):
            return
        if len(self._waiting) < _MAX_WAITING:
            granted = asyncio.get_running_loop().create_future()
            self._waiting[claim] = size, granted
            try:
                self._grant()
                await asyncio.wait([granted], timeout=self._wait_s)
            finally:
                if self._waiting.pop(claim, None):
                    self._grant()
        if claim.bytes < size:
            message = (
                f"other bodies fill the proxy's {self.limit_bytes} bytes (--max-buffered-bytes)"
            )
            raise RelayError("too_many_bytes", message)

    def shrink(self, claim: "Claim", size: int) -> None:
        if size < claim.bytes:
            self._set(claim, size)
            self._grant()

    def _take(self, claim: "Claim", size: int) -> bool:
        other_large = self._large_bytes - _large(claim.bytes)
        is_crowded = other_large and other_large + size > _LARGE_SHARE * self.limit_bytes
        if self.used_bytes - claim.bytes + size > self.limit_bytes or (_large(size) and is_crowded):
            return False
        self._set(claim, size)
        return True

    def _set(self, claim: "Claim", size: int) -> None:
        self.used_bytes += size - claim.bytes
        self._large_bytes += _large(size) - _large(claim.bytes)
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)
        claim.bytes = size

    def _grant(self) -> None:
        is_blocked = False
        for claim, (size, granted) in list(self._waiting.items()):
            if not (is_blocked and _large(size)) and self._take(claim, size):
                del self._waiting[claim]
                with contextlib.suppress(asyncio.InvalidStateError):
                    granted.set_result(None)
            else:
                is_blocked |= bool(_large(size))


def _large(size: int) -> int:
    return size if size > _SMALL_BYTES else 0


class Claim:
    """One exchange's share of the budget."""

    __slots__ = ("_budget", "bytes")

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.bytes = 0

    async def cover(self, size: int, *, declared: int | None, limit: int) -> None:
        """Have room for a body of which `size` bytes have come.

        A large one claims all that it may need at once. Were several to grow step by step, each
        could end up waiting for the others.
        """
        most = limit if declared is None else declared
        if _large(declared or size):
            await self._budget.grow(self, most)
        elif size > self.bytes:
            await self._budget.grow(self, min(2 * size, _SMALL_BYTES, most))

    def shrink(self, size: int = 0) -> None:
        self._budget.shrink(self, size)
