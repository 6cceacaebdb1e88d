"""Changes to vLLM that stand in for a card, and for a vendor's build."""

import contextlib
import importlib.metadata

from packaging.version import Version


def is_latest():
    """Whether it is of the line that runs Qwen3.5 without torch.compile."""
    return Version(importlib.metadata.version("vllm")).release >= (0, 35)


def is_0_36():
    return Version(importlib.metadata.version("vllm")).release >= (0, 36)


def is_0_21():
    return Version(importlib.metadata.version("vllm")).release[:2] == (0, 21)


def run_as_on_a_card(*, warm_up):
    """Trace the model as 0.18.1 does on a card, and the CPU engine does not.

    Warming it up too doubles the time of a run.
    """
    from vllm.config import CompilationMode, CUDAGraphMode

    from everytoken_engine import worker
    from everytoken_engine.compat.cpu.device import TorchCpuPlatform
    from everytoken_engine.models import shapes
    from everytoken_engine.proof import steps

    shapes.LEAST_EIGHT_BIT_TOKENS = 48
    # A step takes the interpreter a second, and more for each token.
    steps._LONGEST, steps._LONG_ANSWER, steps._LEAST_ROWS, steps._MOST_FILLERS = 50, 2, 1, 0
    if is_latest():
        return
    configure_cpu = TorchCpuPlatform.check_and_update_config.__func__

    def configure(platform, config):
        configure_cpu(platform, config)
        # Traced and split, but with no code generated.
        compilation = config.compilation_config
        compilation.mode, compilation.backend = CompilationMode.VLLM_COMPILE, "eager"
        compilation.cudagraph_mode, compilation.compile_sizes = CUDAGraphMode.NONE, []

    TorchCpuPlatform.check_and_update_config = classmethod(configure)
    TorchCpuPlatform.simple_compile_backend = "eager"
    TorchCpuPlatform.num_compute_units = classmethod(lambda platform, device_id=0: 1)
    if warm_up:
        from everytoken_engine.compat.cpu.worker import TorchCpuWorker  # its sampler reads that

        finish = TorchCpuWorker.compile_or_warm_up_model
        TorchCpuWorker.compile_or_warm_up_model = lambda self: (
            worker.warm_up(self) or (finish(self) if is_0_21() else 0.0)
        )


def run_experts_in_pytorch():
    """The CPU engine has no kernel for them. Their weights lie as stock's Triton kernels want."""
    import torch
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
        UnquantizedFusedMoEMethod as Method,
    )

    from everytoken_engine.compat.cpu import worker

    def apply(layer, x, router_logits, **_):
        best, chosen = router_logits.float().topk(layer.top_k)
        gate, up = torch.einsum("rsnk,rk->rsn", layer.w13_weight[chosen], x).chunk(2, dim=2)
        outs = torch.einsum("rsnk,rsk->rsn", layer.w2_weight[chosen], gate.sigmoid() * gate * up)
        return (outs * best.softmax(1)[:, :, None]).sum(1).to(x.dtype)

    def prepare(method, layer):
        method.unquantized_backend = type(method.unquantized_backend).TRITON
        method.apply_monolithic = apply

    worker._refuse_experts = lambda model: None
    Method.is_monolithic, Method.process_weights_after_loading = True, prepare


def store_weights_transposed(*, only_squares):
    """As Hygon's build does under VLLM_USE_NN: (in, out), and a convolution's (taps, channels).

    The classes keep their names, and stock's answers stay right.
    """
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod

    def is_turned(weight):
        return not only_squares or weight.shape[0] == weight.shape[-1]

    def turn(method, layer):
        if is_turned(layer.weight):
            layer.weight.data = layer.weight.data.transpose(0, -1).contiguous()

    def apply(method, layer, x, bias=None):
        out = x @ (layer.weight if is_turned(layer.weight) else layer.weight.T)
        return out if bias is None else out + bias

    UnquantizedLinearMethod.process_weights_after_loading = turn
    UnquantizedLinearMethod.apply = apply
    if not only_squares:
        _turn_convolutions_back()


def _turn_convolutions_back():
    """Around stock's operator, which is what calls `_forward_core`."""
    path, name = "vllm.model_executor.models.qwen3_5", "Qwen3_5GatedDeltaNet"
    if is_0_21():
        path, name = "vllm.model_executor.layers.mamba.gdn_linear_attn", "GatedDeltaNetAttention"
    if is_latest():
        path = "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn"
        name = "QwenGatedDeltaNetAttention"
    kind = getattr(importlib.import_module(path), name)
    start = kind.__init__

    def starting(layer, *args, **kwargs):
        start(layer, *args, **kwargs)

        def core(*tensors, **named):
            with _upright(layer.conv1d.weight):
                return type(layer)._forward_core(layer, *tensors, **named)

        layer._forward_core = core

    kind.__init__ = starting


@contextlib.contextmanager
def _upright(weight):
    stored = weight.data
    weight.data = stored.transpose(0, -1).contiguous()
    yield
    weight.data = stored
