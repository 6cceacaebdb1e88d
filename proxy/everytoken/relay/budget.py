"""The limit on the bytes of all bodies together: requests, unstreamed answers and large events.

A body takes room as its bytes come, so an upload that sends little holds little. It may grow only
while the whole of it would fit, so one of the growing bodies can always finish, and they never all
wait for each other. One of unknown length may come to its limit, even while it is small. Uploads
that have become slow give way to a body that would wait for them.
"""

import asyncio
import contextlib
from collections.abc import Callable
from typing import NamedTuple

from everytoken.relay.failure import RelayError

_SMALL_BYTES = 1 << 20
_LARGE_SHARE = 0.75  # the rest is kept for small bodies, so that uploads cannot starve them
_MAX_WAITING = 256  # each holds one read of its socket


class _Wish(NamedTuple):
    size: int
    whole: int  # what the body counts as, small or large
    room: int  # what it may come to


class Budget:
    def __init__(self, limit_bytes: int, *, wait_s: float) -> None:
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        self.peak_bytes = 0  # since someone last set it to 0
        self._wait_s = wait_s
        self._large_bytes = 0
        self._waiting: dict[Claim, tuple[_Wish, asyncio.Future[None]]] = {}  # oldest first
        self._slow: dict[Claim, Callable[[], None]] = {}  # with how to end each; oldest first
        self._is_relief_due = False

    async def grow(self, claim: "Claim", size: int, *, whole: int, most: int = 0) -> None:
        """Wait for room. The body may yet outgrow `whole`, up to `most`."""
        size, whole = min(size, self.limit_bytes), min(whole, self.limit_bytes)
        # Under a tight limit, a small body cannot wait until there is room for the largest.
        wish = _Wish(size, whole, room=max(whole, min(most, self.limit_bytes // 4)))
        if size <= claim.bytes or self._take(claim, wish):
            return
        if len(self._waiting) < _MAX_WAITING:
            granted = asyncio.get_running_loop().create_future()
            self._waiting[claim] = wish, granted
            try:
                self._relieve_soon()
                await asyncio.wait([granted], timeout=self._wait_s)
            finally:
                self._waiting.pop(claim, None)
        if claim.bytes < size:
            message = (
                f"other bodies fill the proxy's {self.limit_bytes} bytes (--max-buffered-bytes)"
            )
            raise RelayError("too_many_bytes", message)

    def shrink(self, claim: "Claim", size: int) -> None:
        if size < claim.bytes:
            self._set(claim, size, is_large=size > _SMALL_BYTES)
            self._grant()

    def note_slow(self, claim: "Claim", end: Callable[[], None]) -> None:
        """Its client keeps it waiting. Until `forget_slow`, `end` may be called to make room."""
        self._slow[claim] = end
        self._relieve_soon()

    def forget_slow(self, claim: "Claim") -> None:
        self._slow.pop(claim, None)

    def end_a_slow_upload(self) -> bool:
        """For a request that needs its place rather than its bytes. False if none is slow."""
        if claim := next(iter(self._slow), None):
            self._slow.pop(claim)()
        return claim is not None

    def _fits(self, claim: "Claim", wish: _Wish, *, used_bytes: int, large_bytes: int) -> bool:
        other_large = large_bytes - claim.large_bytes
        is_crowded = other_large and other_large + wish.whole > _LARGE_SHARE * self.limit_bytes
        has_room = used_bytes - claim.bytes + wish.room <= self.limit_bytes
        return has_room and not (wish.whole > _SMALL_BYTES and is_crowded)

    def _has_room(self, claim: "Claim", wish: _Wish) -> bool:
        return self._fits(claim, wish, used_bytes=self.used_bytes, large_bytes=self._large_bytes)

    def _take(self, claim: "Claim", wish: _Wish) -> bool:
        if has_room := self._has_room(claim, wish):
            self._set(claim, wish.size, is_large=wish.whole > _SMALL_BYTES)
        return has_room

    def _set(self, claim: "Claim", size: int, *, is_large: bool) -> None:
        large_bytes = size if is_large else 0
        self.used_bytes += size - claim.bytes
        self._large_bytes += large_bytes - claim.large_bytes
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)
        claim.bytes, claim.large_bytes = size, large_bytes

    def _grant(self) -> None:
        for claim, (wish, granted) in list(self._waiting.items()):
            if self._take(claim, wish):
                del self._waiting[claim]
                with contextlib.suppress(asyncio.InvalidStateError):
                    granted.set_result(None)
        self._relieve_soon()

    def _relieve_soon(self) -> None:
        """Once a turn of the loop at most, since thousands of uploads may become slow at once."""
        if self._waiting and not self._is_relief_due:
            self._is_relief_due = True
            asyncio.get_running_loop().call_soon(self._relieve)

    def _relieve(self) -> None:
        """End slow uploads, the largest first, for the oldest waiting body that this would help."""
        self._is_relief_due = False
        used_bytes = self.used_bytes - sum(claim.bytes for claim in self._slow)
        large_bytes = self._large_bytes - sum(claim.large_bytes for claim in self._slow)
        for claim, (wish, _) in self._waiting.items():
            if self._fits(claim, wish, used_bytes=used_bytes, large_bytes=large_bytes):
                for slow in sorted(self._slow, key=lambda each: (-each.large_bytes, -each.bytes)):
                    if self._has_room(claim, wish):
                        break
                    self._set(slow, 0, is_large=False)
                    self._slow.pop(slow)()
                return self._grant()
        # Only under a tight limit can all the holders be waiting. The newest is refused.
        holders = [claim for claim in self._waiting if claim.bytes]
        if holders and sum(claim.bytes for claim in holders) == used_bytes:
            self._waiting.pop(holders[-1])[1].set_result(None)


class Claim:
    """One exchange's share of the budget."""

    __slots__ = ("_budget", "bytes", "large_bytes")

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.bytes = self.large_bytes = 0

    async def cover(self, size: int, *, declared: int | None, limit: int) -> None:
        """Have room for a body of which `size` bytes have come, and a little for the next ones."""
        if size > self.bytes:
            whole = declared or (limit if size > _SMALL_BYTES else min(limit, _SMALL_BYTES))
            size = min(size + min(size, _SMALL_BYTES), whole)
            await self._budget.grow(self, size, whole=whole, most=declared or limit)

    def shrink(self, size: int = 0) -> None:
        self._budget.shrink(self, size)
