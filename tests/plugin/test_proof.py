"""The proof's steps and its verdict, on a scripted engine whose logits depend on every token."""

import dataclasses
import random
import zlib
from types import SimpleNamespace

import pytest
import torch

from everytoken_engine.compat.core import Fed
from everytoken_engine.compat.patches import Patch, Patches
from everytoken_engine.proof import steps
from everytoken_engine.proof.verdict import EIGHT_BITS, EXACT, Sketcher, judge
from everytoken_engine.proof.witness import Witness

VOCABULARY = 700
LIMITS = SimpleNamespace(chunk=300, requests=80, drafts=0, decode_tokens=80)


def logits_after(text):
    seed = zlib.crc32(repr(tuple(text)).encode())
    return torch.randn(VOCABULARY, generator=torch.Generator().manual_seed(seed))


class ScriptedEngine:
    """Stands in for the core, the worker's engine and the whole model."""

    vocabulary, context, is_first_rank = VOCABULARY, 200, True

    def __init__(self, *, drafts=0, admits=80, fault=lambda logits, fed: None):
        self.limits = SimpleNamespace(**vars(LIMITS) | {"drafts": drafts})
        self.admits, self.fault, self.random = admits, fault, random.Random(1)
        self.open, self.batches, self.read_by_stock = {}, set(), []

    def whole_model(self):
        return self

    def graph_sizes(self):
        return [8, 72], [72]

    def reseed(self):
        pass

    def noting_logits(self, note):
        self.note = note
        return Patches()

    def as_stock(self, *, gdn_by_token):
        return Patches()

    def last_states(self, texts, *, alter):
        self.read_by_stock.append(sum(map(len, texts)))
        rows = [logits_after(text[: at + 1]) for text in texts for at in range(len(text))]
        return alter(torch.stack(rows).bfloat16())

    def logits(self, states):
        return states

    def submit(self, name, prompt, *, new_tokens, salt):
        assert len(prompt) + new_tokens <= self.context
        self.open[name] = SimpleNamespace(text=list(prompt), read=0, end=len(prompt) + new_tokens)

    def is_open(self, name):
        return name in self.open

    def abort(self, names):
        self.open = {name: each for name, each in self.open.items() if name not in names}

    def forget(self):
        self.open.clear()

    def step(self):
        budget, parts = self.limits.chunk, []
        for name, request in list(self.open.items())[: self.admits]:
            if not (new := min(len(request.text) - request.read, budget)):
                break
            budget, length = budget - new, len(request.text)
            rows = 1 + self.limits.drafts * (new == 1 and request.read > 0)
            request.read += new
            gained = self.random.randint(1, rows) * (request.read == length)
            logits = torch.full((rows, VOCABULARY), torch.nan)  # rows that nothing is drawn from
            for row in range(min(gained, request.end - length)):
                logits[row] = logits_after(request.text)
                request.read = len(request.text)
                request.text.append(int(logits[row].argmax()))
            parts.append((Fed(name, rows, length, tuple(request.text[length:])), logits))
            if len(request.text) == request.end:
                del self.open[name]
        self.random.shuffle(parts)  # as a runner sorts its rows
        fed, logits = [each for each, _ in parts], torch.cat([each for _, each in parts])
        self.batches.add(len(fed))
        self.fault(logits, fed)
        self.note(logits)
        return fed

    def prove(self):
        witness = Witness(self, allowance=EXACT, gdn_by_token=False)
        return witness.judge(steps.run(self, witness.scope()))


@pytest.mark.parametrize("drafts", [0, 1])
def test_a_sound_engine_passes_at_every_batch_size(drafts):
    engine = ScriptedEngine(drafts=drafts)
    assert engine.prove().passed
    assert engine.batches >= {*range(1, 66), 72, 73}
    assert not engine.open
    assert max(engine.read_by_stock) <= LIMITS.chunk
    if not drafts:  # stock reads what requests share once, in each of its two runs
        assert sum(engine.read_by_stock) < 2 * 1200


def test_a_small_cache_bounds_the_batches():
    engine = ScriptedEngine(admits=5)
    assert engine.prove().passed and engine.batches == {1, 2, 3, 4, 5}


def test_an_engine_that_admits_nothing_is_not_waited_for():
    engine = ScriptedEngine()
    engine.step = list
    with pytest.raises(RuntimeError, match="would not run"):
        engine.prove()


def _swap(logits):
    logits[[0, 1]] = logits[[1, 0]]


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda logits: logits[-1, 3:4].fill_(torch.nan), "not finite"),
        (lambda logits: logits[-1, 3:4].fill_(-torch.inf), "not finite"),
        (lambda logits: logits[-1, :16].zero_(), "from stock's"),  # one tile of the head
        (lambda logits: logits.mul_(1.03), "from stock's"),
        (_swap, "from stock's"),
    ],
)
def test_a_fault_at_one_batch_size_fails_and_is_named(spoil, words):
    engine = ScriptedEngine(admits=40, fault=lambda logits, fed: len(fed) == 11 and spoil(logits))
    passed, said = engine.prove()
    assert not passed and "in a decode of 11 requests" in said and words in said


def test_logits_that_were_not_seen_are_no_pass():
    engine = ScriptedEngine(admits=3)
    witness = Witness(engine, allowance=EXACT, gdn_by_token=False)
    engine.note = lambda logits: None
    with pytest.raises(RuntimeError, match="gave 0 rows"):
        witness.judge(steps.run(engine, dataclasses.replace(witness.scope(), step_sizes=())))


def verdict(*, error, noise, allowance=EXACT, stock=1.0):
    generator = torch.Generator().manual_seed(0)
    base, first, second = torch.randn(3, 50, 512, generator=generator)
    base *= stock
    rows = {"served": base + error * first, "stock": base, "nudged": base + noise * second}
    return judge(**rows, kinds=["a step"] * 50, allowance=allowance)


@pytest.mark.parametrize(
    ("error", "noise", "allowance", "passes"),
    [
        (0.10, 0.10, EXACT, True),  # as with 8-bit activations
        (0.10, 0.01, EXACT, False),
        (0.10, 0.01, EIGHT_BITS, True),
        (0.30, 0.01, EIGHT_BITS, False),
        (1.00, 1.00, EXACT, False),  # weights so unsteady that nothing can be told
        (1.00, 1.00, EXACT._replace(ceiling=torch.inf), True),  # vLLM's dummy ones are, in FP8
        (1.00, 0.10, EXACT._replace(ceiling=torch.inf), False),
    ],
)
def test_the_limit_follows_how_far_rounding_moves_stock(error, noise, allowance, passes):
    assert verdict(error=error, noise=noise, allowance=allowance).passed == passes


@pytest.mark.parametrize(("swapped", "passes"), [(40, True), (0, False)])
def test_a_small_step_may_hold_mostly_rows_that_went_to_another_expert(swapped, passes):
    stock, first, second = torch.randn(3, 200, 512, generator=torch.Generator().manual_seed(0))
    error, noise = torch.full((2, 200, 1), 0.008)
    error[:6], noise[200 - swapped :] = 0.035, 0.04
    rows = {"served": stock + error * first, "stock": stock, "nudged": stock + noise * second}
    kinds = ["a small step"] * 8 + ["the rest"] * 192
    assert judge(**rows, kinds=kinds, allowance=EXACT).passed == passes


@pytest.mark.parametrize("stock", [0.0, torch.nan])
def test_a_stock_that_says_nothing_proves_nothing(stock):
    assert not verdict(error=0, noise=0, stock=stock).passed


def test_sketches_keep_distances_and_ignore_a_shift():
    first, second = torch.randn(2, 8, 50_001, generator=torch.Generator().manual_seed(1))
    sketch = Sketcher()
    distances = (sketch(first + 30) - sketch(second)).norm(dim=1)
    assert distances == pytest.approx((first - second).norm(dim=1), rel=0.1)


def test_lifted_patches_leave_stock_and_come_back():
    class Stock(torch.nn.Module):
        kind = "stock"

    class Ours(torch.nn.Module):
        kind = "ours"

    layer, patches = Stock(), Patches()
    layer.method = "stock"
    patches.set(Patch.PRODUCT, layer, method="first", added=1, __class__=Ours)
    patches.set(Patch.PRODUCT, layer, method="second")

    def state():
        return layer.kind, layer.method, hasattr(layer, "added")

    with patches.lifted():
        assert state() == ("stock", "stock", False)
    assert state() == ("ours", "second", True)
    patches.close()
    assert state() == ("stock", "stock", False)
