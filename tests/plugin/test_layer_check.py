"""The check on real layers, with scripted operations in place of a build that we have not seen."""

from types import SimpleNamespace

import pytest
import torch

from everytoken_engine import check
from everytoken_engine.operations.operation import Sample


class Scripted:
    def __init__(self, *, ours=1.0, broken=None):
        self.ours, self.broken, self.value = ours, broken, 1.0

    def _reach(self, step):
        if self.broken == step:
            raise AttributeError("this build has no such thing")

    def obstacles(self, model):
        return {"low_precision_prefill": None, "linear": None}

    def samples(self, model, choice):
        self._reach("samples")
        yield Sample("linear", "layer 0", self._run)

    def _run(self, steps):
        self._reach("stock" if set(steps) == {1} else "ours")
        return torch.full((4,), self.value)

    def attach(self, model, choice):
        self._reach("attach")
        self.value = self.ours


def checked(monkeypatch, operation):
    monkeypatch.setattr(check, "operations", lambda *_: [operation])
    model = SimpleNamespace(shapes=None, engine=SimpleNamespace(from_each_rank=lambda one: [one]))
    return check.attach_and_check(model, None, SimpleNamespace(uses="linear".__eq__))


@pytest.mark.parametrize("step", ["samples", "stock", "attach", "ours"])
def test_a_failure_at_any_step_leaves_the_kernel_to_stock(monkeypatch, step):
    result = checked(monkeypatch, Scripted(broken=step))
    assert result.kernel == "linear" and "no such thing" in result.off


@pytest.mark.parametrize("ours", [1.1, float("nan"), float("inf")])
def test_another_answer_than_stocks_is_wrong(monkeypatch, ours):
    assert checked(monkeypatch, Scripted(ours=ours)).wrong


def test_rounding_passes(monkeypatch):
    assert checked(monkeypatch, Scripted(ours=1.01)) is None
