"""Turns the recorder of steps on, or says in one line why it is off."""

from collections.abc import Collection

from everytoken_engine import compat
from everytoken_engine.log import logger, summary


def start(key: str, *, versions_to_try: Collection[str]) -> None:
    if obstacle := compat.version_obstacle(allowed=versions_to_try):
        return _say_off(obstacle)
    try:
        from everytoken_engine.compat import scheduler

        scheduler.install(key, _on_fault)
    except (ImportError, AttributeError) as failure:
        _say_off(f"this vLLM lacks what the plugin needs ({failure})")


def _on_fault(fault: Exception) -> None:
    _say_off(f"the recorder failed ({summary(fault)})")


def _say_off(reason: str) -> None:
    logger.warning("everytoken: the engine's steps are not recorded, because %s", reason)
