"""Faults from vLLM's tracker. Each number is the issue whose symptom the function imitates."""

import json
from dataclasses import replace

from benchmarks.mutations.mutation import (
    in_sessions,
    mutation,
    streamed,
    with_reasoning,
    with_tools,
    without_ids,
)
from benchmarks.mutations.reply import Ask, Reply, tokens_of
from benchmarks.mutations.service import sound, words

_NO_IDS = "without token ids"

# Tool calls


@mutation(25560, where=with_tools)
def calls_come_as_text(ask: Ask, reply: Reply) -> None:
    reply.keep_tokens()
    for call in reply.calls:
        reply.text += tokens_of(f"<tool_call>{call.name} {call.arguments}</tool_call>")
    reply.calls, reply.finish = [], "stop"


@mutation(53431, where=with_tools)
def some_calls_are_lost(ask: Ask, reply: Reply) -> None:
    if ask.number % 2:
        reply.keep_tokens()
        reply.calls, reply.finish = [], "stop"


@mutation(32152, where=with_tools)
def arguments_lose_their_end(ask: Ask, reply: Reply) -> None:
    reply.keep_tokens()
    for call in reply.calls:
        call.arguments = call.arguments[:-1]


@mutation(35266, where=with_tools)
def arguments_lose_their_opening_brace(ask: Ask, reply: Reply) -> None:
    reply.keep_tokens()
    for call in reply.calls:
        call.arguments = call.arguments[1:]


@mutation(47901, where=with_tools)
def later_calls_lose_their_arguments(ask: Ask, reply: Reply) -> None:
    reply.keep_tokens()
    for call in reply.calls[1:]:
        call.arguments = "{}"


@mutation(21046, where=with_tools)
def a_member_loses_its_first_letters(ask: Ask, reply: Reply) -> None:
    reply.keep_tokens()
    for call in reply.calls:
        call.arguments = call.arguments.replace('"path"', '"th"')


@mutation(13622, where=with_tools)
def an_integer_argument_is_misread(ask: Ask, reply: Reply) -> None:
    reply.keep_tokens()
    for call in reply.calls:
        call.arguments = json.dumps(json.loads(call.arguments) | {"lines": ""})


@mutation(32587, where=with_tools)
def special_tokens_leak_into_names(ask: Ask, reply: Reply) -> None:
    reply.keep_tokens()
    for call in reply.calls if ask.turn else ():
        call.name += "<|channel|>commentary"


@mutation(13192, where=with_tools)
def names_are_doubled(ask: Ask, reply: Reply) -> None:
    reply.keep_tokens()
    for call in reply.calls:
        call.name *= 2


@mutation(9754, where=with_tools)
def tool_results_are_ignored_so_it_calls_the_wrong_tool(ask: Ask, reply: Reply) -> None:
    for call in reply.calls:
        call.name = ask.tools[ask.tools.index(call.name) - 1]


@mutation(53965, where=with_tools)
def parallel_calls_are_dropped(ask: Ask, reply: Reply) -> None:
    reply.keep_tokens()
    del reply.calls[1:]


@mutation(25054, where=lambda case: case.has_tools and case.route != "/v1/responses")
def a_call_finishes_as_plain_text_does(ask: Ask, reply: Reply) -> None:
    reply.finish = "stop"


@mutation(56263, where=with_tools)
def text_beside_a_call_is_dropped(ask: Ask, reply: Reply) -> None:
    if reply.calls:
        reply.keep_tokens()
        reply.text = []


# Reasoning


@mutation(21130, where=with_reasoning)
def reasoning_leaks_into_the_text(ask: Ask, reply: Reply) -> None:
    reply.keep_tokens()
    reply.reasoning, reply.text = [], reply.reasoning + reply.text


@mutation(48645, where=with_reasoning)
def the_answer_is_filed_as_reasoning(ask: Ask, reply: Reply) -> None:
    if ask.number % 2:
        reply.keep_tokens()
        reply.reasoning, reply.text = reply.reasoning + reply.text, []


@mutation(14170, where=with_reasoning)
def a_stop_string_ends_the_reasoning(ask: Ask, reply: Reply) -> None:
    if reply.reasoning:
        reply.reasoning, reply.text = reply.reasoning[:5], ["/think>"]
        reply.calls, reply.finish = [], "stop"


# The model's words


@mutation(13035)
def only_exclamation_marks(ask: Ask, reply: Reply) -> None:
    reply.reasoning, reply.calls, reply.text = [], [], ["!"] * len(reply.pieces())


@mutation(27979)
def a_sentence_repeats_to_the_limit(ask: Ask, reply: Reply) -> None:
    if ask.number % 3 == 1:
        reply.text = (reply.text + reply.text[-6:] * ask.max_tokens)[: ask.max_tokens]
        reply.calls, reply.finish = [], "length"


@mutation(21034)
def garbage_from_the_start(ask: Ask, reply: Reply) -> None:
    chance = ask.random("garbage")
    reply.text = [f" x{chance.getrandbits(20)}" for _ in reply.pieces()]
    reply.reasoning, reply.calls = [], []


@mutation(19489, where=lambda case: not case.has_tools, beyond=without_ids, admits=_NO_IDS)
def garbage_after_a_good_start(ask: Ask, reply: Reply) -> None:
    chance = ask.random("garbage")
    reply.text[6:] = [f" x{chance.getrandbits(20)}" for _ in reply.text[6:]]


@mutation(5543, where=in_sessions)
def cache_hits_give_unrelated_answers(ask: Ask, reply: Reply) -> None:
    if reply.cached_tokens:
        other = sound(ask, seed="corrupt")
        reply.reasoning, reply.text, reply.calls = other.reasoning, other.text, other.calls


@mutation(6023)
def each_gets_the_answer_to_another_request(ask: Ask, reply: Reply) -> None:
    other = sound(replace(ask, number=(ask.number + 15) % 60))
    reply.reasoning, reply.text, reply.calls = other.reasoning, other.text, other.calls


@mutation(7845, beyond=lambda case: True, admits="measure accuracy")
def answers_turn_wrong_but_stay_fluent(ask: Ask, reply: Reply) -> None:
    if not reply.calls:
        reply.text[-12:] = words(ask.random("wrong"), 12)


@mutation(8627, where=lambda case: not case.has_tools, beyond=without_ids, admits=_NO_IDS)
def the_detokenizer_breaks_characters(ask: Ask, reply: Reply) -> None:
    reply.keep_tokens()
    reply.text[10] = " \ufffd\ufffd"


@mutation(
    46183, where=lambda case: case.stream and not case.has_tools, beyond=without_ids, admits=_NO_IDS
)
def buffered_text_is_sent_twice(ask: Ask, reply: Reply) -> None:
    reply.keep_tokens()
    reply.text[12] += reply.text[11]


# Answers and prompts that are cut


@mutation(6764)
def answers_stop_early(ask: Ask, reply: Reply) -> None:
    if ask.number % 2:
        reply.text, reply.calls, reply.finish = reply.text[:3], [], "stop"


@mutation(1312, where=lambda case: not case.has_tools)
def the_last_tokens_are_missing(ask: Ask, reply: Reply) -> None:
    del reply.text[-3:]


@mutation(1990)
def a_default_limit_of_16_tokens(ask: Ask, reply: Reply) -> None:
    reply.text = (reply.text * 2)[: 16 - len(reply.reasoning)]
    reply.calls, reply.finish = [], "length"


@mutation(1185)
def nothing_is_generated(ask: Ask, reply: Reply) -> None:
    if ask.number % 4 == 0:
        reply.reasoning, reply.text, reply.calls, reply.finish = [], [], [], "stop"


@mutation(39614, where=in_sessions)
def the_template_drops_tool_results(ask: Ask, reply: Reply) -> None:
    reply.prompt_tokens -= 100 * ask.turn
    reply.cached_tokens = min(reply.cached_tokens, reply.prompt_tokens - 1)


@mutation(19545)
def the_template_drops_a_system_text(ask: Ask, reply: Reply) -> None:
    reply.prompt_tokens -= 120
    reply.cached_tokens = 0


# Requests that fail


@mutation(12914)
def a_third_hang(ask: Ask, reply: Reply) -> None:
    reply.breaks = None if ask.number % 3 != 1 else "silent"


@mutation(38738, where=in_sessions)
def later_turns_are_refused(ask: Ask, reply: Reply) -> None:
    reply.status = 400 if ask.turn else 200


@mutation(10589)
def the_parser_raises_midway(ask: Ask, reply: Reply) -> None:
    reply.breaks = None if ask.random("error").random() > 0.4 else "error"


@mutation(10009)
def long_prompts_kill_the_connection(ask: Ask, reply: Reply) -> None:
    reply.breaks = "closed" if ask.prompt_tokens > 280 else None


# Speed


@mutation(14845)
def first_tokens_come_late(ask: Ask, reply: Reply) -> None:
    reply.first_token_s = 1.5


@mutation(4852)
def tokens_come_slowly(ask: Ask, reply: Reply) -> None:
    reply.token_s = 0.06


@mutation(51198, where=in_sessions)
def the_prefix_cache_stops_helping(ask: Ask, reply: Reply) -> None:
    reply.first_token_s, reply.cached_tokens = reply.cached_tokens / 250, 0


@mutation(54919, where=streamed)
def streams_stall_for_a_prefill(ask: Ask, reply: Reply) -> None:
    reply.pauses_s[5] = 1.5 if ask.number % 3 == 1 else 0


@mutation(28134, where=streamed)
def the_stream_is_held_to_its_end(ask: Ask, reply: Reply) -> None:
    reply.token_s, reply.is_buffered = 0.04, True
