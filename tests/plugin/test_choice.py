"""How kernels earn their place, with scripted errors and times in place of a card."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch

from everytoken_kernels.case import Case

AUTO = {"EVERYTOKEN_KERNELS": "auto"}


@dataclass(frozen=True, kw_only=True, repr=False)
class Scripted(Case):
    """Each candidate's `wrong` is its error in percent, and `us` its time."""

    script: tuple
    place: str  # of the trial

    def __hash__(self):
        return hash(self.place)

    def __repr__(self):
        return self.place

    def candidates(self):
        return list(self.script)

    def inputs(self, device):
        return torch.ones(2, 2)

    def run(self, inputs, settings):
        if "raises" in settings:
            raise settings["raises"]
        return (inputs * (1 + settings.get("wrong", 0) / 100),)

    def expect(self, inputs):
        return (inputs,)

    def bytes_read(self):
        return 1

    def timing_inputs(self):
        return [None]

    def time(self, inputs, settings):
        return settings["us"]


@pytest.fixture
def choose(monkeypatch, tmp_path):
    """Takes each kernel's scripts, one for each trial. Stock takes 10 us."""
    from everytoken_engine import attach, operations
    from everytoken_engine.models.shapes import qwen_27b
    from everytoken_engine.settings import read_request
    from everytoken_engine.tuning.store import Tuner
    from everytoken_engine.tuning.trial import Trial

    def choose(env=AUTO, peer=lambda *_: 10, changes=None, ruled_out=None, **scripts):
        def scripted(kernels):
            for kernel in kernels:
                for index, script in enumerate(scripts.get(kernel, [])):
                    case = Scripted(script=script, place=f"{kernel} {index}")
                    yield Trial(kernel, case.place, case, case, peer)

        for kind, kernels in {
            operations.Attention: ["prefill_attention", "decode_attention"],
            operations.GdnPrefill: ["gdn_prefill"],
            operations.Fusions: ["fusions"],
            operations.Projections: ["linear"],
        }.items():
            monkeypatch.setattr(kind, "trials", lambda *_, kernels=kernels: scripted(kernels))
        shapes = replace(qwen_27b(stock_attention="TRITON_ATTN"), **changes or {})
        request = read_request(env)
        tuner = Tuner(shapes=shapes, request=request, model="model", device="cpu")
        choice = attach._choose(SimpleNamespace(shapes=shapes), request, ruled_out or {}, tuner)
        tuner.save(choice)
        return choice

    monkeypatch.setattr("everytoken_engine.tuning.trial.microseconds", lambda calls, _: calls[0])
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    return choose


def winners(choice):
    return {each.trial: each.settings for each in choice.results if not each.off}


def test_the_fastest_right_settings_win(choose):
    script = [{"us": 8}, {"us": 1, "wrong": 5}, {"raises": RuntimeError()}, {"us": 4}, {"us": 6}]
    choice = choose(linear=[script])
    assert winners(choice) == {"linear 0": {"us": 4}}
    assert "2.50x stock" in choice.describe("linear")


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"us": 11}, "slower here"),
        ({"us": 1, "wrong": 3}, "wrong here (error 3.0e-02)"),
        ({"us": 1, "wrong": float("nan")}, "wrong here (error inf)"),
        ({"raises": RuntimeError("out of shared memory")}, "RuntimeError: out of shared memory"),
    ],
)
def test_a_loser_leaves_stock_and_says_why(choose, settings, reason):
    choice = choose(gdn_prefill=[[settings]])
    assert not choice.uses("gdn_prefill") and reason in choice.describe("gdn_prefill")


def test_a_named_kernel_skips_the_timing_and_never_the_check(choose):
    scripts = {"linear": [[{"us": 1, "wrong": 9}, {"us": 99}, {"us": 2}]]}
    choice = choose({"EVERYTOKEN_KERNELS": "all"}, fusions=[[{"wrong": 9}]], **scripts)
    assert winners(choice) == {"linear 0": {"us": 99}}


def test_stock_stays_when_it_cannot_be_timed(choose):
    choice = choose(peer=lambda *_: 1 / 0, linear=[[{"us": 1}]])
    assert "stock could not be timed" in choice.describe("linear")


def test_projections_win_one_by_one_and_fusions_as_a_set(choose):
    one_of_two = [[{"us": 1}], [{"us": 20}]]
    assert list(winners(choose(linear=one_of_two, fusions=one_of_two))) == ["linear 0"]


@pytest.mark.parametrize(("backend", "kept"), [("TRITON_ATTN", True), ("FLASH_ATTN", False)])
def test_prefill_alone_never_costs_a_faster_decode(choose, backend, kept):
    scripts = {"prefill_attention": [[{"us": 1}]], "decode_attention": [[{"us": 20}]]}
    assert choose(changes={"stock_attention": backend}, **scripts).uses("prefill_attention") == kept


@pytest.mark.parametrize(
    ("one", "many", "kept"),
    [
        ({"us": 8}, {"us": 10.1}, True),
        ({"us": 8}, {"us": 11}, False),
        ({"us": 9.9}, {"us": 10.3}, False),
        ({"us": 1}, {"us": 1, "wrong": 9}, False),
    ],
)
def test_a_near_tie_does_not_cost_decode_its_gain(choose, one, many, kept):
    env, flash = {"EVERYTOKEN_KERNELS": "auto,-replays"}, {"stock_attention": "FLASH_ATTN"}
    assert len(winners(choose(env, changes=flash, decode_attention=[[one], [many]]))) == 2 * kept


@pytest.mark.parametrize(
    ("one", "ruled_out", "kept"),
    [
        ({"us": 13.6}, [], True),
        ({"us": 15.1}, [], False),
        ({"us": 1, "wrong": 9}, [], False),
        ({"us": 13.6}, ["replays"], False),
        ({"us": 13.6}, ["fusions"], False),
        ({"us": 13.6}, ["decode_attention"], False),
    ],
)
def test_decode_may_lose_a_few_microseconds_where_replays_need_it(choose, one, ruled_out, kept):
    from everytoken_engine.tuning.trial import Result

    choice = choose(
        changes={"stock_attention": "FLASH_ATTN"},
        ruled_out={kernel: Result(kernel, kernel, off="no") for kernel in ruled_out},
        prefill_attention=[[{"us": 1}]],
        decode_attention=[[one], [{"us": 10}]],
    )
    assert choice.uses("decode_attention") == choice.uses("prefill_attention") == kept


def test_fusions_need_a_backend_that_reads_the_cache_that_they_write(choose):
    fast, vendor = [[{"us": 1}]], {"stock_attention": "ROCM_ATTN"}
    assert "ROCM_ATTN is not" in choose(changes=vendor, fusions=fast).describe("fusions")
    assert choose(changes=vendor, fusions=fast, decode_attention=fast).uses("fusions")


def test_a_kernel_that_was_ruled_out_once_comes_back_with_its_saved_settings(choose):
    from everytoken_engine.tuning.trial import Result

    assert choose(linear=[[{"us": 1}]]).uses("linear")
    differs = {"linear": Result("linear", "linear", off="it differs")}
    assert not choose(ruled_out=differs, linear=[[{"us": 1}]]).uses("linear")
    assert winners(choose(linear=[[{"us": 2}]])) == {"linear 0": {"us": 1}}


def test_an_obstacle_is_the_reason(choose):
    from everytoken_engine.tuning.trial import Result

    choice = choose(ruled_out={"linear": Result("linear", "", off="no")}, linear=[[{"us": 1}]])
    assert choice.describe("linear") == "stock, because no"


def test_the_choice_is_kept_until_the_machine_or_the_model_changes(choose, monkeypatch):
    def used(us, **more):
        return choose(linear=[[{"us": us}]], **more).uses("linear")

    assert used(1) and used(20)
    assert not used(20, changes={"sections": (8, 8, 8)})
    monkeypatch.setattr("triton.__version__", "9")
    assert not used(20)


def test_a_damaged_or_unwritable_cache_does_not_stop_a_start(choose, tmp_path, monkeypatch):
    choose(linear=[[{"us": 20}]])
    (saved,) = tmp_path.glob("everytoken/*")
    saved.write_text('{"results": [')
    assert choose(linear=[[{"us": 1}]]).uses("linear")
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(saved))
    assert choose(linear=[[{"us": 1}]]).uses("linear")


def test_running_out_of_memory_is_not_remembered(choose):
    assert not choose(linear=[[{"raises": torch.OutOfMemoryError()}]]).uses("linear")
    assert choose(linear=[[{"us": 1}]]).uses("linear")
