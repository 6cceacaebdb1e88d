import json
import stat
from array import array

import msgspec
import pytest

from everytoken import traces
from tests.replay.recordings import request, write
from tests.support.command import everytoken


def turn(number, prompt, output, **more):
    fields = {"session": "s", "turn": number, "at": number, "wants_logprobs": True, **more}
    entry, content = request(f"r{number}", prompt, output, **fields)
    content.logprobs = [array("f", [-token / 4 for token in output]).tobytes()]
    return entry, content


def episode_of(run, *turns):
    (episode,) = traces.episodes(write(run, turns))
    return episode


def test_turns_merge_where_one_is_a_prefix_of_the_next(tmp_path):
    episode = episode_of(tmp_path, turn(0, [1, 5], [6, 2]), turn(1, [1, 5, 6, 2, 7], [8]))
    (segment,) = episode.segments
    assert segment.token_ids == [1, 5, 6, 2, 7, 8]
    assert segment.loss_mask == [0, 0, 1, 1, 0, 1]
    assert segment.logprobs == [None, None, -1.5, -0.5, None, -2.0]
    assert [(t.request, t.start, t.end) for t in segment.turns] == [("r0", 2, 4), ("r1", 5, 6)]
    assert episode.complete and segment.divergence is None


def test_the_first_token_that_differs_is_named(tmp_path):
    episode = episode_of(
        tmp_path,
        turn(0, [1, 5], [6, 7]),
        turn(1, [1, 5, 67, 9], [8]),  # the answer was tokenized anew
        turn(2, [1, 5, 6, 7, 3], [4]),
        turn(3, [1, 5, 67], [4]),
    )
    assert [s.token_ids for s in episode.segments] == [
        [1, 5, 6, 7, 3, 4],
        [1, 5, 67, 9, 8],
        [1, 5, 67, 4],
    ]
    assert episode.segments[1].loss_mask == [0, 0, 0, 0, 1]
    found = [msgspec.structs.astuple(s.divergence) for s in episode.segments[1:]]
    assert found == [(0, 2, 6, 67), (1, 3, 9, None)]
    assert episode.complete


@pytest.mark.parametrize("cause", ["missing_turns", "dropped", "no_ids", "unfinished"])
def test_a_gap_is_marked_and_not_patched(tmp_path, cause):
    turns = [turn(0, [1], [2]), turn(1, [1, 2, 3], [4]), turn(2, [1, 2, 3, 4, 5], [6])]
    entry, content = turns[1]
    entry.is_dropped = cause == "dropped"
    entry.outcome = "cancelled" if cause == "unfinished" else "ok"
    content.outputs = [None] if cause == "no_ids" else content.outputs
    episode = episode_of(tmp_path, *(turns[::2] if cause == "missing_turns" else turns))
    assert not episode.complete
    assert [gap.cause for gap in episode.gaps] == [cause]
    assert episode.segments[0].loss_mask == [0, 1, 0, 0, 0, 1]


def test_a_lost_beginning_and_too_few_logprobs_are_gaps(tmp_path):
    entry, content = turn(3, [1], [2, 3])
    content.logprobs = [content.logprobs[0][:4]]
    episode = episode_of(tmp_path, (entry, content))
    assert [gap.cause for gap in episode.gaps] == ["missing_turns", "no_logprobs"]
    assert episode.segments[0].logprobs == [None] * 3


def test_a_refused_request_is_no_gap_and_tenants_share_no_session(tmp_path):
    turns = [turn(0, [1], [], outcome="client_error"), turn(1, [1], [2])]
    found = list(traces.episodes(write(tmp_path, [*turns, turn(0, [1], [3], tenant="b", at=5)])))
    assert [(e.tenant, e.complete, len(e.segments)) for e in found] == [
        (None, True, 1),
        ("b", True, 1),
    ]


@pytest.mark.parametrize(("then", "trained"), [([1, 3, 4, 5, 6, 7, 8], 8), ([1], 2)])
def test_an_aborted_answer_counts_if_the_next_turn_goes_on_from_it(tmp_path, then, trained):
    aborted = turn(0, [1], [3, 4, 5, 6, 7, 8], outcome="truncated")
    episode = episode_of(tmp_path, aborted, turn(1, then, [9, 2]))
    (segment,) = episode.segments
    assert sum(segment.loss_mask) == trained == sum(each is not None for each in segment.logprobs)
    assert [gap.cause for gap in episode.gaps] == ["unfinished"] * (trained == 2)


@pytest.mark.parametrize(("second", "segments"), [("cat", 1), ("dog", 2)])
def test_images_are_a_gap_and_different_ones_are_not_joined(tmp_path, second, segments):
    def showing(name):  # as release 0.2.0 stored it, with only the body to tell by
        part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{name}"}}
        return {"messages": [{"role": "user", "content": [part]}]}

    prompt = [1, *[99] * 20, 5]
    first = turn(0, prompt, [6], body=showing("cat"))
    episode = episode_of(tmp_path, first, turn(1, [*prompt, 6, 7], [8], body=showing(second)))
    assert [gap.cause for gap in episode.gaps] == ["media", "media"]
    assert len(episode.segments) == segments
    assert [each.divergence.at for each in episode.segments[1:]] == [1] * (segments - 1)
    assert episode.segments[-1].token_ids == [*prompt, 6, 7, 8]


def test_shapes_give_no_episodes(tmp_path):
    with pytest.raises(traces.ReadError, match="--capture full"):
        list(traces.episodes(write(tmp_path, [request("a", mode="shape")])))


def test_export_writes_a_private_file_and_never_over_one(tmp_path):
    write(tmp_path, [turn(1, [1], [2]), turn(0, [1], [3], tenant="b")])
    out = tmp_path / "episodes.jsonl"
    done = everytoken("export", tmp_path, "--format", "episodes", "--out", out)
    assert done.code == 0 and "1 of the episodes" in done.err
    lines = [json.loads(line) for line in out.read_text().splitlines()]
    assert lines == [msgspec.to_builtins(episode) for episode in traces.episodes(tmp_path)]
    assert stat.S_IMODE(out.stat().st_mode) == 0o600
    assert everytoken("export", tmp_path, "--format", "episodes", "--out", out).code == 2
    only = everytoken("export", tmp_path, "--format", "episodes", "--tenant", "b").out
    assert json.loads(only)["tenant"] == "b"
