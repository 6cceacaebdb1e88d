"""A time limit on awaited work. It raises `asyncio.TimeoutError`.

Before Python 3.12, `asyncio.wait_for` loses a cancellation that meets its result, and the task
that was told to end runs on.
"""

import sys

if sys.version_info >= (3, 11):
    from asyncio import timeout
else:
    from async_timeout import timeout

__all__ = ["timeout"]
