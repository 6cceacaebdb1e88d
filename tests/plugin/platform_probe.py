"""Load a small Qwen3.5 under CUDA's or ROCm's platform class, without a card, and attach to it.

The card's answers and the outcome of trials and checks are stand-ins. The rest is vLLM's code and
the plugin's.

Usage: python -m tests.plugin.platform_probe cuda|rocm MODEL_FOLDER [ENGINE_ARGUMENTS_AS_JSON]
"""

import contextlib
import json
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
import vllm.platforms
from vllm.platforms.interface import DeviceCapability


def platform(name):
    card = SimpleNamespace(gcnArchName="gfx936", total_memory=64 << 30, multi_processor_count=80)
    torch.cuda.get_device_properties = lambda *_: card
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch.cuda.get_device_name = lambda *_: "card"
    for library in ("_C", "_C_stable_libtorch"):
        sys.modules[f"vllm.{library}"] = mock.Mock()
    torch.ops._C.silu_and_mul = None
    torch.ops._C.cutlass_scaled_mm_supports_fp8 = lambda _: False
    torch.ops._C.cutlass_scaled_mm_supports_block_fp8 = lambda _: False
    if name == "rocm":
        from vllm.platforms.rocm import RocmPlatform as Platform
    else:
        from vllm.platforms.cuda import NonNvmlCudaPlatform as Platform
    Platform.get_device_capability = classmethod(lambda *_, **__: DeviceCapability(9, 0))
    Platform.get_device_name = classmethod(lambda *_, **__: "card")
    Platform.current_device = staticmethod(lambda: "meta")
    return Platform()


def main(name, folder, more="{}"):
    vllm.platforms.current_platform = platform(name)
    from vllm import EngineArgs, envs
    from vllm.config import set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.import_utils import resolve_obj_by_qualname
    from vllm.utils.torch_utils import set_default_torch_dtype

    locked = {"max_model_len": 32768, "max_num_seqs": 128, "max_num_batched_tokens": 4096}
    arguments = EngineArgs(
        folder, language_model_only=True, enforce_eager=True, **locked, **json.loads(more)
    )
    config = arguments.create_engine_config()
    with (
        set_current_vllm_config(config),
        tempfile.TemporaryDirectory() as store,
        mock.patch.object(vllm.platforms.current_platform, "use_custom_allreduce"),
    ):
        init_distributed_environment(1, 0, f"file://{store}/store", 0, "gloo")
        initialize_model_parallel()
        with set_default_torch_dtype(torch.bfloat16), torch.device("meta"):
            model = initialize_model(config)

    from everytoken_engine import check, compat
    from everytoken_engine.tuning import store
    from everytoken_engine.tuning.trial import Result
    from everytoken_kernels.linear.forms import Vector, settings_of

    tried_pages = set()

    def run_trial(trial, **_):
        tried_pages.add(getattr(trial.checked, "page", None))
        return Result(trial.kernel, trial.name, settings=settings_of(Vector(1, 1, 1, 1)))

    store.run_trial = run_trial
    store.Choice.warm_up = lambda *_: None
    check._compare = lambda *_, **__: None
    worker_class = resolve_obj_by_qualname(config.parallel_config.worker_cls)
    worker = worker_class(config, 0, 0, "", is_driver_worker=True)
    worker.model_runner = mock.Mock(get_model=lambda: model, intermediate_tensors=None)
    worker._scoped_allocator_max_split = lambda **_: contextlib.nullcontext()
    config.device_config.device_type = "meta"
    worker.load_model()
    vllm.platforms.current_platform.update_block_size_for_backend(config)
    layers = model.language_model.model.layers
    attention = layers[3].self_attn.attn
    pages = [compat.part().layer_spec(each, config) for each in (attention, layers[0].linear_attn)]
    found = {
        "attention": attention.impl.__module__,
        "layer": type(layers[3]).__name__,
        "head": model.language_model.lm_head.quant_method.apply.__module__,
        "cache": str(pages[0].dtype),
        # On ROCm, 0.18.1 grows the page only as it groups the layers.
        "page": pages[0].block_size * pages[1].page_size_bytes / pages[0].page_size_bytes,
        "tried_pages": list(tried_pages - {None}),
        "compile_key": envs.compile_factors().get("EVERYTOKEN_CHOICE"),
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
