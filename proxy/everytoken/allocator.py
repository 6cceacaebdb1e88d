"""Makes glibc give freed memory back. With another C library, nothing changes."""

import ctypes
from collections.abc import Callable

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _glibc(name: str) -> Callable[..., object]:
    return getattr(ctypes.CDLL(None), name, lambda *_: None)


def give_back(*, blocks_from_bytes: int, spare_from_bytes: int) -> None:
    """Left alone, glibc raises both after each large block, and then keeps what a burst took."""
    _glibc("mallopt")(_M_MMAP_THRESHOLD, blocks_from_bytes)
    _glibc("mallopt")(_M_TRIM_THRESHOLD, spare_from_bytes)


def trim() -> None:
    _glibc("malloc_trim")(0)
