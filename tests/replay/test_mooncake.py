import gzip
import json
from contextlib import closing

import pytest

from everytoken.drive.replay.options import Options, Skip
from everytoken.drive.replay.recording import Recording, Target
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
    with closing(Recording(file, options)) as recording:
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
        (TEXT.replace("1100", "9000"), "--block-tokens"),
        ('{"prompt": "hello"}', "no Mooncake trace"),
    ],
)
def test_a_bad_trace_is_named_before_anything_is_sent(tmp_path, engine, text, message):
    (file := tmp_path / "trace.jsonl").write_text(text)
    everytoken("replay", file, engine.url, "--out", tmp_path / "out").refused(message)
    assert not engine.calls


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
