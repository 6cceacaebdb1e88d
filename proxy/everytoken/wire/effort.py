"""A cap on the work of one parse, so that the event loop can hand heavy ones to a helper.

A step is about a microsecond of the worst input. Each parser pays before it does the work.
"""

import math
import threading
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")

_QUICK_STEPS = 12_000
# Bytes a step, for a native pass that builds no objects, and for one that builds them all.
_SKIMMED, _DECODED = 128, 16


class _Allowance(threading.local):
    steps = math.inf


_left = _Allowance()


class TooHeavyError(Exception):
    """The parse was given up before it changed anything."""


def quickly(parse: Callable[[], _T]) -> _T:
    """Run `parse` under the cap. Outside this call there is none."""
    _left.steps = _QUICK_STEPS
    try:
        return parse()
    finally:
        _left.steps = math.inf


def spend(steps: int) -> None:
    _left.steps -= steps
    if _left.steps < 0:
        raise TooHeavyError


def skim(size_bytes: int) -> None:
    spend(size_bytes // _SKIMMED)


def decode(size_bytes: int) -> None:
    spend(size_bytes // _DECODED)
