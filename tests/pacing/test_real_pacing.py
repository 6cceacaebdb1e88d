"""The pacer in real vLLM: the same traffic unpaced and paced, on small random models."""

import itertools
import json

import pytest

from tests.support.real_engine import run_module

pytestmark = [pytest.mark.engine, pytest.mark.both_vllms]
GAP_S = 0.1
STEPS_TO_LEARN = 15
BLOCK_S = 0.01 + 0.001 * (128 + 8)  # a step of one block, beside decodes


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pacing")
    log = run_module("tests.pacing.drive", "qwen", str(folder))
    return json.loads((folder / "result.json").read_text()) | {"log": log}


def test_vllms_own_schedulers_under_a_script():
    run_module("pytest", "-q", "--tb=short", "tests/pacing/scheduler_checks.py")


def gaps_s(run):
    return [later - at for at, later in itertools.pairwise(run["times"]["stream"])]


def test_the_gap_is_held_or_one_line_says_that_a_block_is_the_least(hybrid):
    takes_whole_blocks = "is a block of 128 tokens" in hybrid["log"]
    assert takes_whole_blocks is hybrid["version"].startswith(("0.18", "0.21"))
    assert hybrid["is_on"] and max(gaps_s(hybrid["unpaced"])) > 0.8
    paced_s = gaps_s(hybrid["paced"])
    assert max(paced_s) < BLOCK_S
    assert takes_whole_blocks or max(paced_s[STEPS_TO_LEARN:]) < GAP_S


def test_a_short_prompt_does_not_wait_for_the_long_ones(hybrid):
    paced = hybrid["paced"]
    assert paced["times"]["short"][0] - paced["sent"]["short"] < 2 * BLOCK_S
    assert paced["times"]["short"][0] < paced["times"]["first"][0]


def test_answers_are_the_same_through_the_prefix_cache_and_preemptions(hybrid):
    unpaced, paced = hybrid["unpaced"], hybrid["paced"]
    assert paced["tokens"] == unpaced["tokens"] and paced["preemptions"] > 0
    assert paced["error"] < 2 * unpaced["error"] < 1e-3


def test_no_cache_hit_is_lost(hybrid):
    unpaced, paced = (hybrid[name]["cached"] for name in ("unpaced", "paced"))
    assert sum(paced.values()) >= sum(unpaced.values())
    assert paced["turn"] >= unpaced["turn"] >= 1024
