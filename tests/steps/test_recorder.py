"""The recorder, told by hand what a scheduler does."""

import itertools

import pytest
from pytest import approx

from everytoken_engine.scheduling import journal
from everytoken_engine.scheduling.events import Poll
from everytoken_engine.scheduling.prefixes import Prefixes
from everytoken_engine.scheduling.recorder import Load, Progress, Recorder

PACE_S = 0.02


class Script:
    def __init__(self, places=8):
        prefixes = Prefixes(hash_tokens=16, block_tokens=16)
        self.recorder = Recorder(rank=0, places=places, budget=4096, prefixes=prefixes)
        self.now, self.keys, self.computed, self.tags = 100.0, itertools.count(), {}, {}

    def join(self, name, prompt=1, cached=0):
        self.computed[name], self.tags[name] = cached, len(self.tags) + 1
        self.recorder.joined(
            name,
            tag=self.tags[name],
            sent=self.now,
            prompt=prompt,
            progress=lambda: Progress(self.computed[name], prompt, None),
        )

    def plan(self, launch_s=0.0, waiting=0, is_cache_full=False, **tokens):
        for name in tokens.keys() & self.computed:
            self.computed[name] += tokens[name]
        load = Load(len(tokens), waiting, 0.5, is_cache_full)
        self.recorder.planned(key := next(self.keys), tokens, load, self.now)
        self.now += launch_s
        self.recorder.launched(key, self.now)
        return key

    def end(self, key, after_s):
        self.now += after_s
        self.recorder.ended(key, self.now)

    def step(self, seconds=PACE_S, times=1, **tokens):
        for _ in range(times):
            self.end(self.plan(**tokens), seconds)

    def finish(self):
        for name in self.tags:
            self.recorder.left(name, self.now)
        frame = self.recorder.frame(Poll(since_s=1e6), self.now)
        assert frame.present == []
        busy_s = sum(step.end - step.start for step in frame.steps)
        assert sum(stay.engine_s for stay in frame.stays) == approx(busy_s, abs=1e-4)
        names = {tag: name for name, tag in self.tags.items()}
        return frame.steps, {names[stay.tag]: stay for stay in frame.stays}


def decoding(*names):
    script = Script()
    for name in names:
        script.join(name)
    script.step(times=11, **dict.fromkeys(names, 1))
    return script


def test_a_prompt_is_charged_what_it_adds_and_shares_the_rest():
    script = decoding("a", "b")
    script.join("long", 3000, cached=1000)
    script.step(1.0, times=2, a=1, b=1, long=1000)
    script.step(a=1, b=1, long=1)
    steps, stays = script.finish()
    assert [(step.count, step.decoding, len(step.reads)) for step in steps] == [
        (1, 0, 2),
        (10, 2, 0),
        (1, 2, 1),
        (1, 2, 1),
        (1, 3, 0),
    ]
    assert (steps[2].pace_s, steps[2].reads[0].seconds) == approx((PACE_S, 1 - PACE_S))
    assert stays["long"].engine_s == approx(2 * (1 - PACE_S) + PACE_S)
    assert stays["long"].cached_tokens == 1000
    assert stays["long"].decodes == [steps[4].start, steps[4].end]
    assert stays["a"].engine_s == approx(11 * PACE_S / 2 + PACE_S)


def test_prompts_in_one_step_are_charged_by_tokens_and_depth():
    script = decoding("a")
    script.join("deep", 17_384, cached=16_384)
    script.join("new", 1000)
    script.step(3 + PACE_S, a=1, deep=1000, new=1000)
    _, stays = script.finish()
    assert (stays["deep"].engine_s, stays["new"].engine_s) == approx((2, 1), rel=0.03)


def test_drafts_are_decoding():
    script = decoding("a")
    script.step(times=5, a=4)
    steps, _ = script.finish()
    assert (steps[-1].count, steps[-1].tokens, steps[-1].reads) == (15, 30, ())


def test_idle_time_is_nobodys():
    script = decoding("a")
    script.recorder.left("a", script.now)
    script.now += 60
    script.join("b")
    script.step(b=1)
    assert script.finish()[1]["b"].engine_s == approx(PACE_S)


def test_a_freeze_is_not_the_pace():
    script = decoding("a")
    script.step(5, a=1)
    script.step(a=1)
    steps, _ = script.finish()
    assert (steps[-2].end - steps[-2].start, steps[-2].pace_s) == approx((5, PACE_S))


def test_a_preempted_request_stops_paying_and_is_read_again():
    script = decoding("a", "b")
    script.recorder.preempted("b")
    script.computed["b"] = 0
    script.step(times=5, a=1, waiting=1, is_cache_full=True)
    script.step(a=1, b=1)
    steps, stays = script.finish()
    assert steps[2].limit == "cache" and steps[3].reads[0].is_again
    assert stays["b"].holds == approx([100, steps[2].start, steps[3].start, steps[3].end])
    assert stays["b"].engine_s == approx(12 * PACE_S / 2)


@pytest.mark.parametrize("launch_s", [0.001, 0.6, 1.0])
def test_under_asynchronous_scheduling_a_launch_belongs_to_its_own_step(launch_s):
    script = decoding("a")
    script.join("long", 1000)
    before = script.plan(a=1)
    read = script.plan(launch_s, a=1, long=1000)
    script.end(before, max(0, PACE_S - launch_s))
    after = script.plan(a=1, long=1)
    script.end(read, 1 + PACE_S - max(PACE_S, launch_s))
    script.recorder.left("long", script.now)  # it has ended, but is in one more step
    script.end(after, PACE_S)
    steps, stays = script.finish()
    assert steps[-2].reads[0].seconds == approx(1 - PACE_S)
    assert stays["long"].engine_s == approx(1)


def test_requests_that_did_not_join_are_no_traffic():
    script = Script()
    script.step(proof=500)
    assert script.finish() == ([], {})


def test_a_late_reader_is_told_what_it_lost_and_a_new_one_begins_now(monkeypatch):
    monkeypatch.setattr(journal, "_KEPT", 10)
    monkeypatch.setattr(journal, "_AT_ONCE", 6)
    script = Script()
    script.join("long", 1000)
    script.step(times=25, long=10)
    new = script.recorder.frame(Poll(since_s=PACE_S / 2), script.now)
    assert (len(new.steps), new.lost, new.present) == (1, 0, [1])
    late = script.recorder.frame(Poll({new.run: 3}), script.now)
    rest = script.recorder.frame(Poll({new.run: late.next}), script.now)
    assert (late.lost, late.has_more, rest.lost, rest.has_more) == (12, True, 0, False)
    starts = [step.start for step in late.steps + rest.steps]
    assert starts == approx([100 + n * PACE_S for n in range(15, 25)])


def chain(document, tokens, own=""):
    """Hashes of a prompt whose first 4,096 tokens are the document."""
    return [(document, n, own * (n >= 256)) for n in range(tokens // 16)]


@pytest.mark.parametrize(
    ("kind", "cached", "expected"),
    [
        ({}, 4096, (4096, "")),
        ({}, 1024, (4096, "evicted")),
        ({"drops_last_block": True}, 3584, (4096, "draft")),
        ({"drops_last_block": True}, 3072, (4096, "evicted")),
        ({"has_state": chain("d", 5000, "one")[4608 // 16 - 1].__eq__}, 0, (4096, "state")),
    ],
)
def test_the_second_question_on_a_document(kind, cached, expected):
    prefixes = Prefixes(hash_tokens=16, block_tokens=512, **kind)
    prefixes.note(first := chain("d", 5000, "one"), 5000)
    assert prefixes.judge(chain("d", 5000, "two"), prompt=5000, cached=cached) == expected
    assert prefixes.judge(chain("another image", 5000), prompt=5000, cached=0) == (0, "")
    assert prefixes.judge(first, prompt=5000, cached=0) == (4608, "evicted")
