"""Runs vLLM's official wheel on a CPU, with PyTorch in place of the kernels that it lacks there."""

import os


def platform() -> str | None:
    """vLLM's platform plugin entry point. Opt-in, so a broken driver never means CPU serving."""
    if os.environ.get("EVERYTOKEN_CPU") != "1":
        return None
    from vllm.version import __version_tuple__

    # Pinning threads takes a C++ operator that the wheel does not have.
    os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
    # The sampler compiles helpers even in eager mode, which takes a C++ compiler and a minute.
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    # There is one worker, so its process group need not reach a network.
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if __version_tuple__[:2] >= (0, 35):
        os.environ["VLLM_SSM_CONV_STATE_LAYOUT"] = "SD"  # (taps, channels), as our reference reads
        return f"{__name__}.v0_35.device.Platform"
    # To our worker, 0 means "size the cache for the model". Unset, vLLM announces another size.
    os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "0")
    return f"{__name__}.v0_18.device.Platform"
