"""The vLLM plugin. Its interface is the variables in `settings`; its modules are private."""

import logging
import os

from everytoken_engine.loopback import confine_store
from everytoken_engine.settings import read_request

_SUPPORTED_VLLM = "0.18.1"

logger = logging.getLogger("vllm.everytoken")  # under vLLM's, for its format and level


def register() -> None:
    """vLLM's general plugin entry point. It runs in every process, so it touches no card."""
    if os.environ.get("_EVERYTOKEN_LOOPBACK") == "1":  # private: `everytoken serve` sets it
        confine_store()
    request = read_request(os.environ)
    if not request:
        return
    import vllm
    from packaging.version import Version

    # Vendors add a suffix.
    if Version(vllm.__version__.partition("+")[0]).base_version != _SUPPORTED_VLLM:
        reason = f"the plugin is made for vLLM {_SUPPORTED_VLLM}, and this is {vllm.__version__}"
        request.refuse_int8_cache(reason)
        logger.warning("everytoken: kernels in use: none, because %s", reason)
        return
    from everytoken_engine import patches

    patches.install(request)
