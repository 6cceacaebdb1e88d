"""Runs vLLM's official wheel on a CPU, with PyTorch in place of the kernels that it lacks there."""

import os

from everytoken_engine.compat import part_name


def platform() -> str | None:
    """vLLM's platform plugin entry point. Opt-in, so a broken driver never means CPU serving."""
    if os.environ.get("EVERYTOKEN_CPU") != "1":
        return None
    # Pinning threads takes a C++ operator that the wheel does not have.
    os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
    # The sampler compiles helpers even in eager mode, which takes a C++ compiler and a minute.
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    # There is one worker, so its process group need not reach a network.
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if part_name() == "v0_18":
        # To our worker, 0 means "size the cache for the model". Unset, vLLM announces another size.
        os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "0")
    else:
        os.environ["VLLM_SSM_CONV_STATE_LAYOUT"] = "SD"  # (taps, channels), as our reference reads
    return f"{__name__}.{part_name()}.device.Platform"
