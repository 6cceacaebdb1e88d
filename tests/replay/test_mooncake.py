import gzip
import json
from contextlib import closing
from itertools import pairwise

import pytest

from everytoken import traces
from everytoken.drive.replay import open_recording
from everytoken.drive.replay.options import Options, Skip, TimeUnit
from everytoken.drive.replay.recording import Target
from everytoken.errors import UserError
from tests.replay.engine import modelled_engine
from tests.replay.recordings import request, write
from tests.support.command import PUBLISHED, everytoken, needs_published

REAL = PUBLISHED / "traces/mooncake-conversation-2000.jsonl"
LINES = [
    {"timestamp": 30, "input_length": 1100, "output_length": 20, "hash_ids": [0, 1, 3]},
    {"timestamp": 0, "input_length": 1030, "output_length": 10, "hash_ids": [0, 1, 2]},
    {"timestamp": 0, "input_length": 600, "output_length": 0, "hash_ids": [0, 4]},
]
TEXT = "".join(json.dumps(line) + "\n" for line in LINES)


def bodies(file, *, context=None, **options):
    options, target = Options(**options), Target({"m": context})
    with closing(open_recording([file], options)) as recording:
        for stored in recording.index.by_arrival():
            made = recording.prepare(stored, options=options, target=target)
            yield made if isinstance(made, Skip) else json.loads(made.body)


def shared(first, second):
    return next(at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)


@pytest.mark.parametrize(
    ("scale", "lengths", "prefixes"),
    [(1, [1030, 600, 1100], (512, 1024)), (0.125, [129, 75, 138], (64, 128))],
)
def test_lengths_and_prefixes_are_kept_at_any_scale(tmp_path, scale, lengths, prefixes):
    (file := tmp_path / "trace.jsonl").write_text(TEXT)
    first, second, third = prompts = [body["prompt"] for body in bodies(file, scale=scale)]
    assert list(map(len, prompts)) == lengths
    assert (shared(first, second), shared(first, third)) == prefixes
    assert all(1000 <= token < 31_000 for prompt in prompts for token in prompt)


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("1100", "1100.0").replace("600", '"600"').encode(),
        gzip.compress(TEXT.rstrip().encode()),
    ],
)
def test_a_trace_as_people_save_it(tmp_path, saved):
    (tmp_path / "clean").write_text(TEXT)
    (tmp_path / "saved").write_bytes(saved)
    assert list(bodies(tmp_path / "saved")) == list(bodies(tmp_path / "clean"))


def test_what_a_small_engine_cannot_hold_is_skipped(tmp_path):
    (file := tmp_path / "trace.jsonl").write_text(TEXT)
    assert [made is Skip.TOO_LONG for made in bodies(file, context=1040)] == [False, False, True]
    assert Skip.TOO_LONG not in bodies(file, context=1040, scale=0.9)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT + '{"timestamp": 1, "input_length": -5, "output_length": 1}', "line 4"),
        (TEXT[:-20], "line 3"),
        (TEXT.replace(": 30,", ': "nan",'), "line 1"),
        (TEXT.replace("1100", "90"), "--block-tokens"),
        (TEXT + '{"input_length": 5, "output_length": 1}', "line 4: it has no `timestamp`"),
        (
            '{"session_id": 1, "timestamp": 0, "input_length": 9000000, "output_length": 1}\n' * 2,
            "limit",
        ),
        ('{"prompt": "hello"}', "no Mooncake trace"),
    ],
)
def test_a_bad_trace_is_named_before_anything_is_sent(tmp_path, engine, text, message):
    (file := tmp_path / "trace.jsonl").write_text(text)
    everytoken("replay", file, engine.url, "--out", tmp_path / "out").refused(message)
    assert not engine.calls


def saved(tmp_path, lines):
    (file := tmp_path / "trace.jsonl").write_text("".join(json.dumps(one) + "\n" for one in lines))
    return file


def span_s(file, **options):
    with closing(open_recording([file], Options(**options))) as recording:
        return recording.last_s - recording.first_s


@pytest.mark.parametrize(("step", "unit"), [(0.2, "s"), (2e5, "us"), (2e8, "ns")])
def test_an_absurd_rate_is_questioned(tmp_path, step, unit):
    lines = [{"timestamp": n * step, "input_length": 9, "output_length": 1} for n in range(101)]
    with pytest.raises(UserError, match="--time-unit"):
        span_s(file := saved(tmp_path, lines))
    assert span_s(file, time_unit=TimeUnit(unit)) == pytest.approx(20)
    assert span_s(file, time_unit=TimeUnit.MS) == pytest.approx(step / 10)


def test_bailians_lines_are_whole_prompts_in_seconds_and_blocks_of_16(tmp_path):
    first = {"chat_id": 7, "parent_chat_id": -1, "timestamp": 1.5, "hash_ids": [1, 2, 3]}
    second = {"chat_id": 9, "parent_chat_id": 7, "timestamp": 61.5, "hash_ids": [1, 2, 4, 5]}
    lengths = [{"input_length": tokens, "output_length": 5} for tokens in (40, 60)]
    file = saved(tmp_path, [first | lengths[0], second | lengths[1]])
    prompts = [body["prompt"] for body in bodies(file)]
    assert (span_s(file), list(map(len, prompts)), shared(*prompts)) == (60, [40, 60], 32)


def test_hash_ids_may_cover_the_prefix_alone(tmp_path):
    line = {"timestamp": 0, "input_length": 3000, "output_length": 1, "hash_ids": [1, 2]}
    prompts = [body["prompt"] for body in bodies(saved(tmp_path, [line, line]))]
    assert (len(prompts[0]), shared(*prompts)) == (3000, 1024)


def test_a_sessions_turns_add_up_and_wait_as_in_aiperf(tmp_path):
    turn = {"session_id": "s", "input_length": 100, "output_length": 32}
    lines = [
        {**turn, "timestamp": 0, "input_length": 1000, "hash_ids": [1, 2]},
        {**turn, "session_id": "other", "timestamp": 1},
        {**turn, "delay": 300},
        turn,
        {**turn, "timestamp": 310},  # which has passed by then
    ]
    with modelled_engine(prefill_s=0.05) as engine:
        flags = ("--out", tmp_path / "out")
        assert everytoken("replay", saved(tmp_path, lines), engine.url, *flags).code == 0
    calls = [call for call in engine.handler.served if call.headers["x-session-id"] == "s"]
    assert [len(call.prompt) for call in calls] == [1000, 1132, 1264, 1396]
    assert all(b.prompt[:-100] == a.prompt + a.output for a, b in pairwise(calls))
    sent = sorted((t.started_at, t.duration_s) for t in traces.read(flags[1]) if t.session == "s")
    pauses = [start - sum(before) for before, (start, _) in pairwise(sent)]
    assert pauses[0] > 0.29 and min(pauses) >= 0


def test_a_turn_with_a_timestamp_keeps_it(tmp_path):
    """It does not wait its distance from the first turn once more after that has ended."""
    turn = {"session_id": "s", "input_length": 9, "output_length": 1}
    file = saved(tmp_path, [turn | {"timestamp": 0}, turn | {"timestamp": 700}])
    with modelled_engine(prefill_s=0.7) as engine:
        everytoken("replay", file, engine.url, "--out", tmp_path / "out")
    first, second = engine.handler.served
    assert 0 < second.arrived_s - first.ended_s < 0.69


def test_an_export_does_not_blame_the_engine_for_a_prompt_that_was_dropped(tmp_path):
    write(tmp_path, [request(1, is_dropped=True)])
    said = everytoken("export", tmp_path, "--format", "mooncake").err
    assert "1 prompts were dropped or damaged" in said and "no ids" not in said


@needs_published
def test_aiperfs_published_session():
    file = PUBLISHED / "traces/aiperf-agentic-first-session.jsonl"
    lengths = [len(body["prompt"]) for body in bodies(file)]
    assert (len(lengths), lengths[:2]) == (13, [42277, 42277 + 335 + 1855])


@pytest.mark.slow
@needs_published
def test_the_published_trace_keeps_its_reuse():
    seen, reused, total = set(), 0, 0
    for body in bodies(REAL, scale=1 / 32):
        prompt, chain = body["prompt"], 0
        for start in range(0, len(prompt), 16):
            chain = hash((chain, *(block := prompt[start : start + 16])))
            reused += len(block) * (chain in seen)
            seen.add(chain)
        total += len(prompt)
    assert reused / total == pytest.approx(0.294, abs=0.002)  # as its source measured


@pytest.mark.parametrize(
    ("real", "rebuilt"),
    [(15, 0), (100, 96), (1030, 1024), (1087, 1024), (1088, 1088), (5000, 4992)],
)
def test_a_shapes_prefix_is_shared_to_its_block(tmp_path, real, rebuilt):
    prompts = [[*range(real), *[mark] * 200] for mark in (1, 2)]
    write(tmp_path, [request(n, prompt, mode="shape", at=n) for n, prompt in enumerate(prompts)])
    assert shared(*(body["prompt"] for body in bodies(tmp_path))) == rebuilt


def test_a_scaled_replay_is_held_to_the_scaled_lengths(tmp_path, engine):
    (file := tmp_path / "trace.jsonl").write_text(TEXT)
    flags = ("--out", tmp_path / "out", "--scale", 0.1, "--json")
    summary = everytoken("replay", file, engine.url, *flags).json
    assert summary["fidelity"]["same_prompt_length"] == 3
    assert any("all 3 were scaled to 0.1" in note for note in summary["notes"])
