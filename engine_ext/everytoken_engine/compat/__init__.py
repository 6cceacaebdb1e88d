"""The only code that imports vLLM.

`engine.Engine` is what the rest of the plugin sees of it. What differs between versions is a
`interface.Part`. To support another version, write its part and add it to `_PARTS`.
"""

import functools
import importlib
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from everytoken_engine.compat.interface import Part

# By the versions that each is tested on.
_PARTS = {"0.18.1": "v0_18", "0.21.0": "v0_21", "0.35.0": "v0_35", "0.36.0": "v0_35"}


def version() -> str:
    import vllm

    return str(vllm.__version__)


def _release(text: str) -> tuple[int, ...]:
    """Without a vendor's suffix. What is no version gives nothing."""
    from packaging.version import InvalidVersion, Version

    try:
        return (*Version(text.partition("+")[0]).release, 0, 0)[:3]
    except InvalidVersion:
        return ()


def version_obstacle(allowed: Collection[str]) -> str | None:
    here = _release(version())
    if version() in allowed or (here and here in map(_release, [*_PARTS, *allowed])):
        return None
    return (
        f"the plugin is tested on vLLM {' and '.join(_PARTS)}, and this is {version()}. "
        f"To try it, set EVERYTOKEN_TRY_VLLM={version()}"
    )


def part_name() -> str:
    """That of the nearest tested version. The CPU engine's folders have the same names."""
    major, minor, _ = _release(version()) or (1, 0, 0)
    nearest = min(_PARTS, key=lambda each: abs(_release(each)[1] - minor - 1000 * major))
    return _PARTS[nearest]


@functools.cache
def part() -> "Part":
    found: Part = importlib.import_module(f"{__name__}.{part_name()}").PART
    return found


def cache_root() -> Path:
    from vllm import envs

    return Path(envs.VLLM_CACHE_ROOT)
