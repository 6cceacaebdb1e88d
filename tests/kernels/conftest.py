"""The kernels run on the card where there is one, and otherwise in Triton's interpreter."""

import os
import sys
from unittest import mock

import pytest
import torch

from tests.kernels.interpreter import adjust_the_interpreter

if not torch.cuda.is_available():
    assert "triton" not in sys.modules, "Triton chooses its interpreter when it is first imported"
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        import triton

        # The knob outlives the variable, which other tests' processes must not inherit.
        triton.knobs.runtime.interpret = True
        adjust_the_interpreter()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
