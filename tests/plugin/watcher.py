"""A worker extension that notes which kernels run, and which are compiled."""

import contextlib
import functools
import os

import torch
import triton
import triton.language as tl

CANARY = "_canary"  # compiles while we watch, so a watcher that is blind fails its test
_launches = []  # in the interpreter: each one's kernel, and what a compiler would tell it apart by


@triton.jit
def _canary(out):
    tl.store(out, 1.0)


@functools.cache
def _specialiser(kernel):
    """Triton's own function from a launch's arguments to the key of its compiled variant."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction, create_function_from_signature

    compiled = JITFunction(kernel.fn, **kernel.kwargs)
    backend = triton.compiler.make_backend(GPUTarget("cuda", 90, 32))
    return create_function_from_signature(compiled.signature, compiled.params, backend)


def note_interpreted_launches():
    """Call this before the engine starts, so that its warm-up counts."""
    from triton.runtime.interpreter import InterpretedFunction

    launch = InterpretedFunction.run

    def noting(kernel, *args, grid, warmup, **kwargs):
        _, *variant = _specialiser(kernel)(*args, **kwargs)
        _launches.append((kernel.fn.__name__, repr(variant)))
        return launch(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    InterpretedFunction.run = noting


class Watcher:
    def start_watching(self):
        self.launched, self.compiled, self.watching = set(), [], contextlib.ExitStack()
        if os.environ.get("TRITON_INTERPRET") == "1":
            self.watching.callback(self._read_launches, since=len(_launches))
            return
        triton.knobs.runtime.jit_post_compile_hook = lambda fn, **_: self.compiled.append(fn.name)
        # Kernels replayed from a graph are seen by the card's profiler alone.
        profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self.watching.callback(lambda: self.launched.update(e.name for e in profile.events()))
        self.watching.enter_context(profile)

    def _read_launches(self, since):
        self.launched = {name for name, _ in _launches[since:]}
        for name, variant in set(_launches[since:]) - set(_launches[:since]):
            print(f"A card would compile {name} in a request, for {variant}")
            self.compiled.append(name)

    def count_lone_prompts(self):
        """Those that have run as one graph."""
        lone = getattr(getattr(self, "everytoken_attached", None), "lone_prompts", None)
        return lone.played if lone else 0

    def stop_replays(self):
        """Returns how many steps were replayed since the start."""
        replays = getattr(getattr(self, "everytoken_attached", None), "replays", None)
        if replays:
            replays.stop()
        return replays.played if replays else 0

    def stop_watching(self):
        _canary[(1,)](torch.zeros(1, device=self.device))
        self.watching.close()
        return {"launched": sorted(self.launched), "compiled": self.compiled}
