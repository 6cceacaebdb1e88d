"""A short soak, and proof that its checks can fail."""

import pytest
from msgspec.structs import replace

from benchmarks.relay import servers
from benchmarks.soak.checks import Seen, problems
from benchmarks.soak.plan import KINDS, plan
from benchmarks.soak.run import Soak
from everytoken.meter.record import Choice, Record


@pytest.mark.slow
def test_every_request_is_counted_once_and_nothing_is_lost_or_leaked():
    async def soak(rig):
        run = await Soak.start(rig, seed=1)
        for requests in (3000, 1000, 1000):
            await run.round(requests)
        return run.finish()

    totals = servers.run(soak)
    assert totals.problems == []
    assert set(totals.kinds) == {kind.name for kind in KINDS}
    assert set(totals.outcomes) == {kind.outcome for kind in KINDS}
    assert totals.restarts == 3
    assert 0 < totals.disturbed < totals.requests / 2


PLAN = plan(1, 0)._replace(kind=KINDS[0], asks_ids=True)
TOKENS = PLAN.script.tokens
IDS = PLAN.script.ids(0, TOKENS)
SEEN = Seen("ok", PLAN.script.text(0, TOKENS), tuple(IDS))
CHOICE = Choice(index=0, output_tokens=TOKENS, chunk_tokens=[1] * TOKENS, token_ids=IDS)
TRACE = Record(
    id="a",
    started_at=0,
    endpoint="/v1/chat/completions",
    model=PLAN.script.model,
    stream=True,
    outcome="ok",
    duration_s=1,
    output_tokens=TOKENS,
    choices=[CHOICE],
)


@pytest.mark.parametrize(
    ("seen", "trace", "complaint"),
    [
        (SEEN._replace(text=SEEN.text[3:]), TRACE, "text"),
        (SEEN._replace(ids=SEEN.ids[::-1]), TRACE, "ids"),
        (SEEN._replace(outcome="truncated"), replace(TRACE, outcome="truncated"), "not ok"),
        (SEEN, None, "no trace"),
        (SEEN, replace(TRACE, outcome="cancelled"), "the trace says cancelled"),
        (SEEN, replace(TRACE, output_tokens=TOKENS - 1), "counts"),
        (SEEN, replace(TRACE, choices=[replace(CHOICE, token_ids=IDS[::-1])]), "counts"),
        (SEEN, replace(TRACE, choices=[replace(CHOICE, chunk_tokens=[1])]), "times"),
    ],
    ids=range(8),
)
def test_the_checks_notice(seen, trace, complaint):
    assert list(problems(PLAN, SEEN, TRACE, disturbed=False)) == []
    [problem] = problems(PLAN, seen, trace, disturbed=False)
    assert complaint in problem
