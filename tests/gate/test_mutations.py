"""A seeded sample of `python -m benchmarks.mutations known`."""

import itertools
import random

import pytest

from benchmarks.mutations.mutation import mutations_in
from benchmarks.mutations.trial import Bench

MUTATIONS = mutations_in("known")


def pairs_in(cases):
    return {pair for case in cases for pair in itertools.combinations(enumerate(case), 2)}


def test_each_known_mutation_has_its_report_and_all_cover_every_pair_of_cases():
    known = mutations_in("known")
    assert len({one.report for one in known} - {None}) == len(known) >= 30
    # Two kinds of traffic, four routes, streamed or not, and all or a group.
    assert len(pairs_in(case for one in known for case in one.cases())) == 3 * 2 * 4 + 3 * 2 * 2


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_sample_of_mutations_does_not_pass(tmp_path, seed):
    chance = random.Random(seed)
    cases = sorted({case for one in MUTATIONS for case in one.cases()})
    routes = sorted({case.route for case in cases})
    case = chance.choice([case for case in cases if case.route == routes[seed]])
    bench = Bench(case, tmp_path)
    # A busy machine may slow the sound engine, but cannot change its answers.
    assert all("behaviour" not in key and "completion" not in key for key in bench.run(None).keys)
    for mutation in chance.sample([one for one in MUTATIONS if one.where(case)], 4):
        trial = bench.run(mutation)
        assert not trial.is_wrong, trial
