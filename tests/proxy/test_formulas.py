"""The definition of each figure, on a clock that the test sets."""

import json
import random
from itertools import accumulate, pairwise

import pytest
from msgspec.structs import replace
from prometheus_client import CollectorRegistry
from prometheus_client import Histogram as LibraryHistogram
from prometheus_client.exposition import choose_encoder

from everytoken.export.exposition import Exposition
from everytoken.export.histogram import Edges, Histogram
from everytoken.export.prometheus import Metrics
from everytoken.meter.formulas import (
    longest_answer,
    meets_slo,
    record_meets_slo,
    slo_result,
    tier_of,
)
from everytoken.wire.request import CHAT
from tests.proxy.recordings import tap_for
from tests.support.fake_engine import DONE, role, token, usage
from tests.support.proxy import total


def measure(timed_events, body=b'{"stream":true}', failure=None, metrics=None):
    """The record and the metric samples of one stream. Times are in milliseconds."""
    metrics = metrics or Metrics(None, None)
    tap, timeline = tap_for(CHAT, body)
    metrics.opened(timeline, [])
    for at_ms, data in timed_events:
        tap.feed(data, round(at_ms * 1e6))
        list(metrics.refresh([], engine_is_up=True))  # a scrape at any time changes no total
    timeline.is_answered = True
    timeline.end(failure=failure)
    record = timeline.snapshot()
    metrics.ended(record)
    registry = CollectorRegistry()
    registry.register(metrics)
    return record, [sample for family in registry.collect() for sample in family.samples]


def buckets(samples, name):
    named = (sample for sample in samples if sample.name == f"everytoken_{name}_bucket")
    return sorted((float(sample.labels["le"]), sample.value) for sample in named)


def test_a_role_chunk_and_a_comment_start_no_clock():
    record, samples = measure([(5, role()), (20, b": ping\n\n"), (300, token("a"))])
    assert (record.ttft_s, record.output_tokens) == (0.3, 1)
    assert total(samples, "time_to_first_token_seconds_sum") == 0.3
    assert total(samples, "time_to_first_token_seconds_count") == 1
    assert total(samples, "time_per_output_token_seconds_count") == 0  # one token has no pace


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("answer", [token("4"), token([{"index": 0}], field="tool_calls")])
def test_reasoning_is_the_first_token_but_not_the_first_answer(field, answer):
    record, samples = measure([(1, role()), (100, token("hm", field=field)), (5000, answer)])
    assert (record.ttft_s, record.first_answer_s) == (0.1, 5)
    assert total(samples, "time_to_first_answer_seconds_sum") == 5


def test_ids_in_empty_deltas_are_kept_and_timed():
    record, samples = measure([(1, role()), (10, token("", [1])), (30, token("", [5, 6]))])
    assert (record.ttft_s, record.first_answer_s) == (0.01, None)
    assert record.choices[0].token_ids == [1, 5, 6]
    assert total(samples, "silent_tokens_total") == total(samples, "output_tokens_total") == 3


def test_chunks_of_several_tokens():
    record, samples = measure([(at, token("abc", [1, 2, 3])) for at in (100, 130, 160)])
    assert record.output_tokens == 9
    assert total(samples, "time_per_output_token_seconds_sum") == pytest.approx(0.0075)
    gaps = dict(buckets(samples, "inter_token_latency_seconds"))
    assert (gaps[0.007943], gaps[0.01]) == (0, 6)  # six samples of 30 ms / 3


def test_each_choice_has_its_own_pace():
    events = [(1, role()), (10, token("a")), (15, token("a", index=1))]
    events += [(20, token("b")), (55, token("b", index=1))]
    record, samples = measure(events, b'{"stream":true,"n":2}')
    assert [choice.tpot_s for choice in record.choices] == pytest.approx([0.01, 0.04])
    assert total(samples, "inter_token_latency_seconds_sum") == pytest.approx(0.05)
    assert total(samples, "time_to_first_token_seconds_count") == 1
    assert total(samples, "prompt_tokens_total") == 3


def test_fewer_ids_than_usage_says():
    record, samples = measure([(1, role()), (10, token("a")), (50, token("b")), (51, usage(3, 5))])
    assert (record.output_tokens, record.count_source, record.ids_complete) == (5, "usage", False)
    assert record.choices[0].tpot_s == pytest.approx(0.01)
    assert total(samples, "output_tokens_total") == 5
    assert total(samples, "counted_requests_total", source="usage") == 1


def test_a_request_that_did_not_end_well_gives_no_pace():
    _, samples = measure([(1, role()), (10, token("a")), (50, token("b"))], failure="cut_off")
    assert total(samples, "time_per_output_token_seconds_count") == 0
    assert total(samples, "request_duration_seconds_count") == 1
    assert total(samples, "output_tokens_total") == 2


def test_what_cannot_be_read_is_a_miss():
    record, samples = measure([(1, role()), (2, b"data: {oops\n\n"), (3, token("a")), (4, DONE)])
    assert (record.misses, record.ids_complete) == (1, False)
    assert total(samples, "measuring_misses_total") == 1


@pytest.mark.parametrize("pace_ms", [26, 49])
def test_the_buckets_tell_a_pace_to_within_a_tenth(pace_ms):
    _, samples = measure([(100 + pace_ms * step, token("a")) for step in range(20)])
    edges = buckets(samples, "time_per_output_token_seconds")
    p99_s = next(edge for edge, count in edges if count)
    assert pace_ms <= p99_s * 1000 <= pace_ms * 1.1


@pytest.mark.parametrize("name", ["time_to_first_token_seconds", "time_per_output_token_seconds"])
def test_neighbouring_edges_are_at_most_a_tenth_apart(name):
    _, samples = measure([(10, token("a")), (20, token("b"))])
    edges = [edge for edge, _ in buckets(samples, name)[:-1]]
    assert max(high / low for low, high in pairwise(edges)) <= 1.1


@pytest.mark.parametrize(
    ("tokens", "tier"),
    [(None, "unknown"), (4095, "0-4K"), (4096, "4-8K"), (16384, "16-32K"), (32768, "32K+")],
)
def test_tiers(tokens, tier):
    assert tier_of(tokens) == tier
    _, samples = measure([(1, role(tokens and range(tokens))), (10, token("a"))])
    assert total(samples, "time_to_first_token_seconds_count", tier=tier) == 1


@pytest.mark.parametrize(
    ("ttft_ms", "pace_ms", "result"), [(500, 20, "met"), (501, 20, "missed"), (500, 31, "missed")]
)
def test_slo_counts_are_exact(ttft_ms, pace_ms, result):
    events = [(ttft_ms, token("a")), (ttft_ms + pace_ms, token("b"))]
    _, samples = measure(events, metrics=Metrics(0.5, 0.03))
    assert total(samples, "slo_requests_total", result=result) == 1
    assert total(samples, "slo_requests_total") == 1


@pytest.mark.parametrize(
    ("outcome", "duration_s", "ttft_s", "more", "verdict"),
    [
        ("engine_error", 0.1, None, {}, False),
        ("rejected", 0.1, None, {"status": 503}, False),
        ("rejected", 0.1, None, {"status": 413}, None),
        ("client_error", 0.1, None, {}, None),
        ("cancelled", 0.5, None, {}, None),
        ("cancelled", 2.0, None, {}, False),
        ("cancelled", 2.0, None, {"upload_s": 1.5}, None),
        ("timeout", 2.0, None, {"status": 408}, None),
        ("ok", 9.0, 0.5, {}, False),
        ("ok", 9.0, 0.5, {"held_back_s": 4.0}, True),
    ],
)
def test_whose_fault_a_miss_is(outcome, duration_s, ttft_s, more, verdict):
    limits = {"streamed": True, "ttft_limit_s": 1.0, "tpot_limit_s": 0.05}
    assert meets_slo(outcome, duration_s, ttft_s, [0.1], **limits, **more) is verdict


@pytest.mark.parametrize(
    ("duration_s", "tokens", "more", "verdict"),
    [
        (3.5, 11, {}, True),
        (3.51, 11, {}, False),
        (9.0, 11, {"held_back_s": 6.0}, True),
        (9.0, 11, {"upload_s": 5.5}, True),
        (9.0, 11, {"upload_s": 5.4}, False),
        (9.0, 0, {}, None),
        (9.0, 11, {"ttft_limit_s": None}, None),
        (9.0, 11, {"tpot_limit_s": None}, None),
        (9.0, 1, {"tpot_limit_s": None}, False),
    ],
)
def test_a_whole_answer_gets_one_ttft_and_a_tpot_for_each_further_token(
    duration_s, tokens, more, verdict
):
    given = {"streamed": False, "ttft_limit_s": 1.0, "tpot_limit_s": 0.25, **more}
    assert meets_slo("ok", duration_s, None, [], tokens=tokens, **given) is verdict


@pytest.mark.parametrize(
    ("asked", "waited_s", "verdict"),
    [
        ({"max_tokens": 11}, 3.51, False),
        ({"max_tokens": 11}, 3.5, None),
        ({"max_tokens": 11, "max_completion_tokens": 12}, 3.51, None),
        ({"max_output_tokens": "11"}, 3.51, False),
        ({"max_tokens": -1}, 99, None),
        ({"max_tokens": 1e30}, 99, None),
        ({}, 99, None),
    ],
)
def test_a_client_that_gives_up_on_a_whole_answer_that_is_overdue_is_a_miss(
    asked, waited_s, verdict
):
    _, timeline = tap_for(CHAT, json.dumps(asked).encode())
    record = replace(timeline.snapshot(), outcome="cancelled", duration_s=waited_s)
    assert record_meets_slo(record, ttft_limit_s=1.0, tpot_limit_s=0.25) is verdict


@pytest.mark.parametrize(
    ("known", "waited_s", "result"),
    [
        ({}, 1.0, None),
        ({}, 1.01, "unknown"),
        ({"upload_s": 5.0}, 6.0, None),
        ({"output_unknown": False}, 99, None),  # it left during its own upload
        ({"max_tokens": 11}, 3.5, "unknown"),
        ({"max_model_len": 11}, 3.51, "missed"),
        ({"max_model_len": 12}, 3.51, "unknown"),
        ({"engine_tokens": 0}, 1.01, "missed"),
        ({"engine_tokens": 10, "max_tokens": 999}, 3.51, "missed"),
        ({"engine_tokens": 10}, 3.5, None),
        ({"engine_tokens": 10, "held_back_s": 1.0}, 4.0, None),
        ({"stream": True, "ttft_s": 0.5, "output_tokens": 10, "engine_tokens": 10}, 3.51, "missed"),
        ({"stream": True, "ttft_s": 0.5, "output_tokens": 10}, 3.51, "unknown"),
        ({"stream": True, "ttft_s": 0.5, "output_tokens": 10}, 3.5, None),
        ({"outcome": "ok"}, 99, "unknown"),
        ({"outcome": "client_error"}, 99, None),
    ],
)
def test_a_client_that_left_is_judged_by_what_is_known_of_its_tokens(known, waited_s, result):
    _, timeline = tap_for(CHAT, b"{}")
    left = {"outcome": "cancelled", "duration_s": waited_s, "output_unknown": True}
    record = replace(timeline.snapshot(), **left | known)
    assert slo_result(record, ttft_limit_s=1.0, tpot_limit_s=0.25) == result


@pytest.mark.parametrize(
    ("total", "choices", "longest"), [(12, [10, 2], 10), (11, [0, 0], 6), (7, [], 7)]
)
def test_choices_do_not_add_up_to_a_longer_allowance(total, choices, longest):
    assert longest_answer(total, choices) == longest


@pytest.mark.parametrize("accept", ["", "application/openmetrics-text; version=1.0.0"])
def test_a_histogram_is_written_as_the_library_writes_it(accept):
    registry = CollectorRegistry()
    for name, models in (("one", ['a,le="+Inf"} 1\n\\é']), ("two", ["a", "b"])):
        histogram = LibraryHistogram(name, "About.", ["model", "at"], registry=registry)
        for model in models:
            histogram.labels(model, "x").observe(0.3)
    exposition = Exposition(accept)
    list(exposition.add(registry))
    assert exposition.text() == choose_encoder(accept)[0](registry)


@pytest.mark.parametrize("most_tokens", [1, 3])
def test_gaps_in_bulk_fall_where_single_ones_do(most_tokens):
    chance, edges = random.Random(0), Edges(-4, 2, 10)
    gaps_us = [0, 100, 101, 10**9, *(round(10 ** chance.uniform(1, 8.5)) for _ in range(500))]
    tokens = [chance.randint(1, most_tokens) for _ in gaps_us]
    bulk, single = Histogram(edges), Histogram(edges)
    bulk.add_gaps([0, *accumulate(gaps_us)], [1, *tokens])
    for gap_us, count in zip(gaps_us, tokens, strict=True):
        for _ in range(count):
            single.add(gap_us / count / 1e6)
    assert bulk.buckets() == single.buckets() and bulk.sum_s == pytest.approx(single.sum_s)
