"""A worker extension that notes which kernels run, and which are compiled."""

import contextlib
import os
from unittest import mock

import torch
import triton


class Watcher:
    def start_watching(self):
        self.launched, self.compiled, self.watching = set(), [], contextlib.ExitStack()
        if os.environ.get("TRITON_INTERPRET") == "1":
            from triton.runtime.interpreter import GridExecutor

            launch = GridExecutor.__call__

            def noting(grid, *args, **kwargs):
                self.launched.add(grid.fn.__name__)
                return launch(grid, *args, **kwargs)

            self.watching.enter_context(mock.patch.object(GridExecutor, "__call__", noting))
            return
        triton.knobs.runtime.jit_post_compile_hook = lambda fn, **_: self.compiled.append(fn.name)
        # Kernels replayed from a graph are seen by the card's profiler alone.
        profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self.watching.callback(lambda: self.launched.update(e.name for e in profile.events()))
        self.watching.enter_context(profile)

    def stop_watching(self):
        self.watching.close()
        return {"launched": sorted(self.launched), "compiled": self.compiled}
