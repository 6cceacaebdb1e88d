"""Runs in each Python that a test starts."""

import gc
import os
import warnings

if "EVERYTOKEN_CPU" in os.environ:
    gc.set_threshold(50_000)  # which saves a seventh of vLLM's import

# A warning from our own code is an error, as in pytest.
for category in (DeprecationWarning, FutureWarning, RuntimeWarning, UserWarning):
    warnings.filterwarnings("error", category=category, module="everytoken")
