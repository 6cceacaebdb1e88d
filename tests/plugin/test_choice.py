"""How kernels earn their place, with scripted errors and times in place of a card."""

from dataclasses import dataclass, replace

import pytest
import torch

from everytoken_kernels.case import Case

AUTO = {"EVERYTOKEN_KERNELS": "auto"}


@dataclass(frozen=True, kw_only=True)
class Scripted(Case):
    """Each candidate's `wrong` is its error in percent, and `us` its time."""

    script: tuple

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
    from everytoken_engine import choice, survey, trials
    from everytoken_engine.settings import read_request

    def choose(env=AUTO, peer=lambda *_: 10, changes=None, **scripts):
        def scripted(kernel, *_):
            for index, script in enumerate(scripts.get(kernel, [])):
                case = Scripted(script=script)
                yield trials.Trial(f"{kernel} {index}", case, case, peer)

        monkeypatch.setattr(choice, "trials", scripted)
        found = replace(survey.qwen_27b("TRITON_ATTN"), **changes or {})
        return choice.choose(found, read_request(env), "model", "cpu")

    monkeypatch.setattr(choice, "microseconds", lambda calls, _: calls[0])
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    return choose


def test_the_fastest_right_settings_win(choose):
    script = [{"us": 8}, {"us": 1, "wrong": 5}, {"raises": RuntimeError()}, {"us": 4}, {"us": 6}]
    choice = choose(linear=[script])
    assert choice.settings() == {"linear 0": {"us": 4}}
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
    assert choice.settings() == {"linear 0": {"us": 99}}


def test_stock_stays_when_it_cannot_be_timed(choose):
    choice = choose(peer=lambda *_: 1 / 0, linear=[[{"us": 1}]])
    assert "stock could not be timed" in choice.describe("linear")


def test_projections_win_one_by_one_and_fusions_as_a_set(choose):
    one_of_two = [[{"us": 1}], [{"us": 20}]]
    assert list(choose(linear=one_of_two, fusions=one_of_two).settings()) == ["linear 0"]


@pytest.mark.parametrize(("backend", "kept"), [("TRITON_ATTN", True), ("FLASH_ATTN", False)])
def test_prefill_alone_never_costs_a_faster_decode(choose, backend, kept):
    scripts = {"prefill_attention": [[{"us": 1}]], "decode_attention": [[{"us": 20}]]}
    assert choose(changes={"stock_attention": backend}, **scripts).uses("prefill_attention") == kept


def test_an_obstacle_is_the_reason(choose):
    choice = choose(changes={"obstacles": {"linear": "no"}}, linear=[[{"us": 1}]])
    assert choice.describe("linear") == "stock, because no"


def test_the_choice_is_kept_until_the_machine_or_the_model_changes(choose, monkeypatch):
    def used(us, **more):
        return choose(linear=[[{"us": us}]], **more).uses("linear")

    assert used(1) and used(20)
    assert not used(20, changes={"dtype": "float16"})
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
