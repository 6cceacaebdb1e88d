"""The pacer in vLLM's own schedulers, with a script for the model.

test_real_pacing.py runs these in a process of their own, since vLLM picks its platform once.
"""

from concurrent.futures import Future
from unittest import mock

import numpy as np
import pytest

from everytoken_engine.compat import short_prompts, undrafted
from tests.pacing import scripted
from tests.plugin.stand_ins import is_latest
from tests.support.real_engine import model_folder

pytestmark = pytest.mark.engine
GAP_S = 0.06


@pytest.fixture(scope="module")
def config():
    return scripted.config_of(model_folder())


def script_for(config, *, is_hybrid=False, is_asynchronous=True, blocks=400, seed=0):
    scheduler = scripted.scheduler_for(
        config, is_hybrid=is_hybrid, is_asynchronous=is_asynchronous, blocks=blocks
    )
    return scripted.Script(scheduler, GAP_S, is_asynchronous=is_asynchronous, seed=seed)


def finish(script, *requests):
    for steps in range(20_000):
        if all(request.is_finished() for request in requests):
            assert script.paced.is_on
            return steps
        script.step()
    raise AssertionError("a request starves")


@pytest.mark.parametrize("is_asynchronous", [False, True])
@pytest.mark.parametrize("is_hybrid", [False, True])
def test_the_gap_holds_through_drafts_preemptions_and_aborts(config, is_hybrid, is_asynchronous):
    from vllm.v1.request import RequestStatus

    script = script_for(config, is_hybrid=is_hybrid, is_asynchronous=is_asynchronous, blocks=36)
    draw, sent = script.draw, []
    for _ in range(40):
        document = [draw.randrange(3)] * draw.choice([0, 0, 700, 3000])
        own = draw.choices(range(10, 99), k=int(2 ** draw.uniform(0, 12)))
        share = draw.choice(["", "a 1.0", "b 3.0"])
        sent.append(script.send(document + own, draw.choice([1, 30, 400]), share=share))
        for _ in range(draw.randrange(8)):
            script.step()
        if draw.random() < 0.15:
            name = draw.choice(sent).request_id
            script.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)
    finish(script, *sent)
    assert script.counts["preemptions"] > 0 and script.counts["3 drafts"] > 1000
    assert 0.03 < np.percentile(script.gaps_s, 99.5) < 1.1 * GAP_S


def test_tenants_share_by_the_weights_in_their_headers(config):
    script = script_for(config)
    script.send([5] * 20, 8000)
    light, heavy = (
        [script.send([10 * weight + at] * 8000, 1, share=f"t{weight} {weight}") for at in range(4)]
        for weight in (1, 3)
    )
    finish(script, *heavy)
    assert sum(each.num_computed_tokens for each in light) == pytest.approx(32_000 / 3, rel=0.1)


def test_a_grammar_that_compiles_holds_up_nobody_and_is_then_served(config):
    script, grammar = script_for(config), Future()
    script.send([5] * 20, 8000)
    structured = script.send([6] * 20, 1, grammar=grammar)
    for at in range(3):
        assert finish(script, script.send([7 + at] * 100, 1)) < 12
    long = script.send([20] * 8000, 1)
    grammar.set_result(mock.Mock())
    finish(script, structured)
    assert not long.is_finished()


def test_a_fault_of_the_pacers_leaves_the_scheduler_stock(config, caplog):
    script = script_for(config)
    long = script.send([5] * 8000, 1)
    with mock.patch.object(script.paced.pacer, "plan", side_effect=KeyError):
        for _ in range(3):
            script.step()
    assert long.is_finished() and caplog.text.count("no longer paced") == 1


def test_an_engine_that_orders_by_priority_is_refused(config):
    with (
        mock.patch.object(config.scheduler_config, "policy", "priority"),
        pytest.raises(ValueError, match="--scheduling-policy priority is not supported"),
    ):
        script_for(config)


@pytest.mark.skipif(not is_latest(), reason="no earlier scheduler pads")
@pytest.mark.parametrize("is_paced", [False, True])
def test_a_prompt_of_one_token_is_not_padded_with_drafts(config, is_paced):
    script = script_for(config, is_hybrid=True)
    script.paced.is_on = is_paced
    short_prompts.pad_no_prompts(script.scheduler)
    script.send([20] * 30, 400)
    for _ in range(5):
        script.step()
    short = script.send([21], 5)
    step = script.scheduler.schedule()
    assert step.num_scheduled_tokens == {"1": 1 + scripted.DRAFTS, short.request_id: 1}
    assert step.num_spec_tokens_to_schedule == scripted.DRAFTS


@pytest.mark.skipif(is_latest(), reason="its runner keeps each request's drafts")
def test_a_request_that_missed_a_step_comes_back_without_placeholders(config):
    """Near the context's end it waits a step, to learn how many drafts were accepted."""
    undrafted.install()
    script, returns = script_for(config), []
    schedule, last = script.scheduler.schedule, {}

    def noting():
        step = schedule()
        back = {*step.scheduled_cached_reqs.req_ids} - last.keys()
        returns.extend(step.scheduled_spec_decode_tokens.get(name) for name in back)
        last.clear()
        last.update(step.num_scheduled_tokens)
        return step

    script.scheduler.schedule = noting
    for _ in range(40):
        finish(script, script.send([20] * (config.model_config.max_model_len - 8), 8))
    assert len(returns) > 5 and not any(returns)
