"""What the plugin says."""

import logging

from everytoken_engine.settings import Request

logger = logging.getLogger("vllm.everytoken")  # under vLLM's, for its format and level


def stay_stock(request: Request, *, because: str) -> None:
    request.refuse_int8_cache(because)
    logger.warning("everytoken: kernels in use: none, because %s", because)


def summary(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1][:200]}"
