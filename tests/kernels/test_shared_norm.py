"""A product takes over a begun norm only for the very output that it was begun for."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from everytoken_engine.settings import read_request
from everytoken_engine.tuning.choice import Choice
from everytoken_engine.tuning.trial import run_trial
from everytoken_kernels.case import error
from everytoken_kernels.linear import kernel, reference
from everytoken_kernels.norm.reference import Norm
from tests.kernels.shapes import DEVICE, DTYPE

WIDTH = 128


def random(*shape, scale=1.0):
    return scale * torch.randn(shape, dtype=getattr(torch, DTYPE), device=DEVICE)


def chain(*, fails=lambda trial: False):
    """Two products with a norm between them, and what the second must give for an input."""
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod

    from everytoken_engine.compat.steps import Limits
    from everytoken_engine.models.loaded import Site
    from everytoken_engine.models.shapes import Shapes
    from everytoken_engine.operations.projections import Product, Projections

    def layer():
        sizes = {"output_partition_sizes": [WIDTH], "input_size": WIDTH}
        weight, method = random(WIDTH, WIDTH, scale=0.1), object.__new__(UnquantizedLinearMethod)
        method.apply = lambda own, x, bias: torch.nn.functional.linear(x, own.weight)
        return SimpleNamespace(prefix="proj", weight=weight, quant_method=method, **sizes)

    norm = SimpleNamespace(weight=random(WIDTH, scale=0.3), variance_epsilon=1e-6)
    sites = Site(layer=layer(), residual=True), Site(layer=layer(), norm=norm)
    pair = tuple(site.projection(DTYPE) for site in sites)
    limits = Limits(dtype=DTYPE, context=64, chunk=64, requests=4)
    shapes, request = (
        Shapes(limits=limits, fused=pair, chained=(pair,)),
        read_request({"EVERYTOKEN_KERNELS": "all"}),
    )
    choice = Choice()
    with mock.patch.object(choice, "uses", return_value=True):
        for trial in Projections(shapes, request).trials(choice):
            result = run_trial(trial, timed=False, device=DEVICE)
            result.off = "it is wrong here" if fails(trial) else result.off
            choice.add(trial, result)
    first, second = (Product(site, shapes=shapes, request=request, choice=choice) for site in sites)
    first.share_norm(second, shapes=shapes, choice=choice)
    return (
        first,
        second,
        lambda x: reference.linear(x, sites[1].layer.weight, Norm(norm.weight, 1e-6)),
    )


@pytest.mark.parametrize(
    ("between", "norms_launched"),
    [(lambda x: x, 0), (lambda x: x.flip(0), 1), (lambda x: x[:2], 1)],
    ids=["the output", "another tensor", "its first rows"],
)
def test_only_the_first_products_own_output_skips_the_norms_launch(between, norms_launched):
    first, second, expected = chain()
    (x,) = first(random(3, WIDTH), random(3, WIDTH))
    x = between(x)
    with mock.patch.object(kernel, "rms_norm", wraps=kernel.rms_norm) as norm:
        assert error(*second(x), expected(x)) < 0.01
        assert norm.call_count == norms_launched
        x.copy_(random(*x.shape))  # a buffer that is used again
        assert error(*second(x), expected(x)) < 0.01


def test_past_our_tiles_one_launch_adds_the_residual_and_does_the_whole_norm():
    first, second, expected = chain()
    given, residual = random(70, WIDTH), random(70, WIDTH)
    with mock.patch.object(kernel, "rms_norm", wraps=kernel.rms_norm) as norm:
        (x,) = first(given, residual)
        assert error(*second(x), expected(x)) < 0.01
    assert norm.call_count == 1
    assert error(x, reference.linear(given, first._site.layer.weight, residual=residual)) < 0.01


def test_a_pair_that_fails_its_trial_keeps_the_norms_launch():
    first, second, expected = chain(fails=lambda trial: trial.name.startswith("norm into"))
    (x,) = first(random(3, WIDTH), random(3, WIDTH))
    with mock.patch.object(kernel, "rms_norm", wraps=kernel.rms_norm) as norm:
        assert error(*second(x), expected(x)) < 0.01
    assert norm.call_count == 1
