"""`explain` on real vLLM: its blame, its advice, and the causes of cache misses."""

import random
import re

import httpx
import pytest

from tests.replay.recordings import SECRET
from tests.support.command import everytoken
from tests.support.proxy import running_proxy
from tests.support.real_engine import INTERPRETED, run_module, running_engine

pytestmark = pytest.mark.engine
KEY = {"EVERYTOKEN_STEPS_KEY": "tests"}


@pytest.mark.both_vllms
def test_by_intervention():
    log = run_module("pytest", "-qs", "--tb=line", "tests/explain/engine_checks.py", **INTERPRETED)
    print(*re.findall(r"(?m)^.* s (?:saved|when followed)$", log), sep="\n")


def test_a_prefix_is_on_another_rank_only_if_that_would_have_hit_it(tmp_path):
    def words(count, seed):
        return random.Random(seed).choices(range(100, 8000), k=count)

    document = words(180, "document")  # a block of the engine's, and a part of the next
    prompts = {
        "first": (0, document, "cold"),
        "elsewhere": (1, document, "rank"),
        "back": (0, document, "hit"),
        "under-a-block": (0, words(100, "start"), "cold"),
        "under-a-block-elsewhere": (1, words(100, "start"), "cold"),
    }
    run, capture = tmp_path / "run", ("--capture", "full")
    with (
        running_engine(tmp_path, "--data-parallel-size", "2", env=KEY) as engine,
        running_proxy(engine.url, "--trace-dir", run, *capture, env=KEY | SECRET) as proxy,
        httpx.Client(trust_env=False, timeout=300) as client,
    ):
        for name, (rank, start, _) in prompts.items():
            client.post(
                f"{proxy.url}/v1/completions",
                json={"model": "m", "prompt": start + words(5, name), "max_tokens": 1},
                headers={"x-request-id": name, "x-data-parallel-rank": str(rank)},
            ).raise_for_status()
    found = {each["id"]: each for each in everytoken("explain", run, "--json").json["requests"]}
    assert all(each["is_told"] for each in found.values())
    causes = {name: each["cache"]["cause"] for name, each in found.items()}
    assert causes == {name: cause for name, (*_, cause) in prompts.items()}
    missed = found["elsewhere"]["cache"]
    assert (missed["earlier"], missed["missed_tokens"]) == ("first", 128)
    engines = everytoken("report", run, "--json").json["engines"]
    assert [engine["rank"] for engine in engines] == [0, 1]
