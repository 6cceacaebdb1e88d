"""Which steps are played from a recording. `test_logprobs` shows on a card that they are right."""

from types import SimpleNamespace

import pytest

from everytoken_engine.compat import replays
from everytoken_engine.compat.patches import Patches

pytestmark = [pytest.mark.engine, pytest.mark.both_vllms]
WARM = "." * replays.PATIENCE


class Runner:
    """Its history has a dot for each step that it ran, a P for each played, a + for new pages."""

    def __init__(self, monkeypatch, *, can_record=True):
        self.history, self.is_reading, self.samplers = "", False, []
        self.sampler = SimpleNamespace(use_flashinfer=True)
        monkeypatch.setattr(replays, "Studio", object)
        monkeypatch.setattr(replays.Replays, "_record", lambda *_: can_record)
        monkeypatch.setattr(replays.Replays, "_play", lambda _: self._note("P"))
        monkeypatch.setattr(replays.Replays, "_add_pages", lambda *_: self._note("+"))
        replays.Replays(SimpleNamespace(model_runner=self), Patches(), print)

    def _note(self, mark):
        self.history += mark

    def execute_model(self, planned, **options):
        self._note(".")
        batch = SimpleNamespace(has_prefill=self.is_reading)
        self.execute_model_state = SimpleNamespace(input_batch=batch)

    def sample_tokens(self, grammar):
        self.samplers.append(self.sampler.use_flashinfer)

    def run(self, count, *, dummy_run=False, **changes):
        for _ in range(count):
            self.execute_model(step(**changes), dummy_run=dummy_run)
            self.sample_tokens(None)
        return self.history


def step(*, new_block_ids=(None, None), **changes):
    empty = """scheduled_new_reqs finished_req_ids preempted_req_ids new_block_ids_to_zero
        kv_cache_block_copies mamba_prefill_checkpoints scheduled_encoder_inputs skip_drafts
        encoder_input_updates free_encoder_mm_hashes has_structured_output_requests"""
    fields = dict.fromkeys(empty.split()) | {"num_scheduled_tokens": {"a": 1, "b": 1}}
    fields |= {"scheduled_spec_decode_tokens": {}, "num_spec_tokens_to_schedule": 0}
    fields |= {"total_num_scheduled_tokens": 2}
    cached = SimpleNamespace(new_block_ids=new_block_ids)
    return SimpleNamespace(**fields | changes, scheduled_cached_reqs=cached)


@pytest.mark.parametrize(
    "change",
    [
        {"kv_cache_block_copies": [(7, 8)]},
        {"scheduled_new_reqs": ["a"]},
        {"finished_req_ids": {"c"}},
        {"preempted_req_ids": {"c"}},
        {"num_scheduled_tokens": {"a": 1}},
        {"num_scheduled_tokens": {"b": 1, "a": 1}},
        {"num_scheduled_tokens": {}},
        {"scheduled_spec_decode_tokens": {"a": [-1]}},
        {"num_spec_tokens_to_schedule": 2},
        {"has_structured_output_requests": True},
        {"dummy_run": True},
    ],
)
def test_any_change_is_stocks_to_run_and_ends_the_recording(monkeypatch, change):
    runner = Runner(monkeypatch)
    assert runner.run(replays.PATIENCE + 2) == f"{WARM}PP"
    runner.run(1, **change)
    assert runner.run(replays.PATIENCE + 1) == f"{WARM}PP.{WARM}P"


@pytest.mark.parametrize(
    "pages", [{"new_block_ids": [None, ([7], [])]}, {"new_block_ids_to_zero": [7]}]
)
def test_new_pages_are_added_before_a_play_and_never_recorded(monkeypatch, pages):
    runner = Runner(monkeypatch)
    runner.run(replays.PATIENCE)
    runner.run(1, **pages)
    runner.run(1)
    runner.run(1, **pages)
    assert runner.run(1) == f"{WARM}.P+PP"


def test_a_batch_is_recorded_sooner_while_batches_last(monkeypatch):
    runner = Runner(monkeypatch)
    runner.run(replays.LASTING + 1)
    runner.history = ""
    for name, steps in [("c", 1), ("d", 3), ("e", replays.PATIENCE + 1)]:
        runner.run(steps, num_scheduled_tokens={name: 1})
    assert runner.history == f"..PP{WARM}P"


def test_a_prompt_that_is_read_in_equal_pieces_is_never_played(monkeypatch):
    runner = Runner(monkeypatch)
    runner.is_reading = True
    assert "P" not in runner.run(20)


def test_nor_is_a_step_that_could_not_be_recorded_or_a_large_one(monkeypatch):
    assert "P" not in Runner(monkeypatch, can_record=False).run(20)
    many = dict.fromkeys(range(replays.MOST_REQUESTS + 1), 1)
    assert "P" not in Runner(monkeypatch).run(20, num_scheduled_tokens=many)
    assert "P" not in Runner(monkeypatch).run(20, total_num_scheduled_tokens=replays.MOST_ROWS + 1)


def test_the_step_before_a_recording_samples_as_the_recording_will(monkeypatch):
    runner = Runner(monkeypatch)
    runner.run(10)
    assert runner.samplers == [True] * (replays.PATIENCE - 1) + [False]
    assert runner.sampler.use_flashinfer
