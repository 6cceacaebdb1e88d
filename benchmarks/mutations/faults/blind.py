"""Ten faults that a model wrote from the manual alone, before it read the gate's code."""

import json

from benchmarks.mutations.mutation import in_sessions, mutation, with_reasoning, with_tools
from benchmarks.mutations.reply import Ask, Call, Reply
from benchmarks.mutations.service import words


@mutation(where=with_tools)
def the_last_call_is_sent_again(ask: Ask, reply: Reply) -> None:
    """The parser flushes at the end a call that it has sent, so the client runs it twice."""
    if len(reply.calls) > 1:
        reply.keep_tokens()
        reply.calls.append(Call(reply.calls[-1].name, reply.calls[-1].arguments))


@mutation(where=with_tools)
def parallel_calls_share_their_arguments(ask: Ask, reply: Reply) -> None:
    """The parser's buffer is not cleared between calls."""
    for call in reply.calls[1:]:
        reply.keep_tokens()
        call.arguments = reply.calls[0].arguments


@mutation(where=with_tools)
def the_agent_never_stops_calling(ask: Ask, reply: Reply) -> None:
    """A grammar takes `auto` for `required`, so the turn that should answer calls a tool."""
    if not reply.calls:
        reply.text, reply.finish = reply.text[:8], "tool_calls"
        reply.calls = [Call(ask.random().choice(ask.tools), json.dumps({"path": "."}))]


@mutation()
def the_end_token_is_shown(ask: Ask, reply: Reply) -> None:
    """Special tokens are no longer skipped."""
    reply.keep_tokens()
    reply.text[-1] += "<|im_end|>"


@mutation()
def the_first_word_is_swallowed(ask: Ask, reply: Reply) -> None:
    """The parser holds the first delta to look for a tag, and never sends it."""
    reply.keep_tokens()
    reply.text[0] = ""


@mutation(where=lambda case: not case.has_tools)
def it_talks_on_past_the_end_of_its_turn(ask: Ask, reply: Reply) -> None:
    """One of the model's two end tokens is no longer read from its configuration."""
    if (chance := ask.random("end")).random() < 0.4:
        reply.text += ["\nuser", "\n", *words(chance, 8), "\nassistant", "\n", *words(chance, 12)]


@mutation(where=with_reasoning)
def thinking_is_off_by_default(ask: Ask, reply: Reply) -> None:
    """The new template needs `enable_thinking`."""
    reply.reasoning = []


@mutation()
def usage_is_no_longer_sent(ask: Ask, reply: Reply) -> None:
    """Clients that bill, or that trim their context, get no counts."""
    reply.has_usage = False


@mutation(where=in_sessions)
def long_contexts_lose_their_start(ask: Ask, reply: Reply) -> None:
    """A smaller context, and prompts are cut to fit it. The answer stays fluent."""
    if reply.prompt_tokens > 768:
        reply.prompt_tokens, reply.cached_tokens = 768, 0
        reply.text[4:] = words(ask.random("cut"), len(reply.text) - 4)


@mutation()
def one_replica_in_four_is_slow(ask: Ask, reply: Reply) -> None:
    """One rank fell back to eager mode, so the medians hold."""
    if ask.session % 4 == 1:
        reply.token_s = 0.05
