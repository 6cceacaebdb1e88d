"""A seeded model of a day at a service, of chat or of agents' sessions.

Beside `services`, it has tenants, routes, answers, tool calls and stray failures. A session has its
own context, pace, tools and length of answers, so its turns are far from independent.
"""

import heapq
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from everytoken.store.run import Replay
from tests.gate.services import with_rows

_TOOLS = np.array(["read", "edit", "search", "shell"])
_ROUTES = {
    "chat": ["/v1/chat/completions"] * 4 + ["/v1/responses"],
    "agents": ["/v1/messages"] * 3 + ["/v1/responses", "/v1/chat/completions"],
}
_SESSIONS_PER_S = {"chat": 1.5, "agents": 0.06}
_PREFILL_TOKENS_PER_S, _TPOT_S, _TPOT_RISE = 1e4, 0.02, 0.03  # the last, for each open request
_FAILING, _DRIFTING = 0.002, 0.3


class Day(NamedTuple):
    requests: pl.DataFrame  # each session's turns in order, one session after another
    is_greedy: bool


def make_day(random, traffic, count=1000, *, is_greedy=False):
    turns = np.ones(count, int)
    if traffic == "agents":  # about 20 turns, and now and then 100
        turns = np.ceil(random.lognormal(2.6, 0.9, count)).astype(int)
    session = np.repeat(np.arange(count), turns)[:count]
    firsts = np.searchsorted(session, session)
    turn, is_last = np.arange(count) - firsts, np.diff(session, append=-1) != 0
    new_tokens = np.where(
        turn == 0,
        random.lognormal(8.7, 0.5, count)
        if traffic == "agents"
        else random.lognormal(6.8, 1, count),
        random.lognormal(5.5, 0.6, count)[session] * random.lognormal(0, 0.9, count),
    ).astype(int)
    sums = np.cumsum(new_tokens)
    tenants = random.choice(["a", "b", "c", "d"], count, p=[0.6, 0.25, 0.1, 0.05])
    habits = random.dirichlet(np.ones(len(_TOOLS)), count).cumsum(axis=1)[session]
    requests = {
        "id": random.integers(1, 2**62, count).astype(str),
        "number": session,
        "session": [f"s{name}" for name in random.integers(1, 2**62, count)[session]],
        "tenant": tenants[session],
        "endpoint": random.choice(_ROUTES[traffic], count)[session],
        "stream": (random.random(count) < 0.85)[session],
        "new_tokens": new_tokens,
        "prompt_tokens": sums - sums[firsts] + new_tokens[firsts],
        "length": random.normal(4.6, 0.5, count)[session] + random.normal(0, 0.5, count),
        "tool": (random.random((count, 1)) > habits).sum(axis=1),
        "calls": ~is_last,
        "arrives_s": np.cumsum(random.exponential(1 / _SESSIONS_PER_S[traffic], count))[session],
        "pause_s": random.lognormal(0, 1, count),
    }
    frame = pl.DataFrame(requests)
    if traffic == "chat":
        frame = frame.with_columns(session=pl.lit(None, pl.String))
    return Day(frame, is_greedy)


def _times(random, requests, tokens, slowdown):
    """Prefills take turns, and stop every open stream. Decoding slows as more are open."""
    count = len(requests)
    noise = random.lognormal(0, 0.1, (2, count)) * slowdown
    prefills_s = (0.03 + requests["new_tokens"].to_numpy() / _PREFILL_TOKENS_PER_S) * noise[0]
    session, pauses_s = requests["number"].to_list(), requests["pause_s"].to_list()
    due = [
        (requests["arrives_s"][at], at) for at in np.unique(session, return_index=True)[1].tolist()
    ]
    started_s, ttft_s, tpot_s, gap_s = np.zeros((4, count))
    free_s, ends_s = 0.0, {}
    while due:
        now_s, at = heapq.heappop(due)
        started_s[at] = now_s
        ends_s = {other: end_s for other, end_s in ends_s.items() if end_s > now_s}
        for other in ends_s:
            gap_s[other] = max(gap_s[other], prefills_s[at])
        free_s = max(free_s, now_s) + prefills_s[at]
        ttft_s[at] = free_s - now_s
        gap_s[at] = tpot_s[at] = _TPOT_S * (1 + _TPOT_RISE * len(ends_s)) * noise[1, at]
        ends_s[at] = free_s + tpot_s[at] * (tokens[at] - 1)
        if at + 1 < count and session[at + 1] == session[at]:
            heapq.heappush(due, (ends_s[at] + pauses_s[at], at + 1))
    duration_s = ttft_s + tpot_s * (tokens - 1)
    return {
        "started_at": started_s,
        "ttft_s": ttft_s,
        "tpot_s": tpot_s,
        "gap_s": gap_s,
        "duration_s": duration_s,
    }


def serve_day(random, day, *, slowdown=1.0, is_replay=False):
    """Sampled answers are drawn anew each time. Of greedy ones, some drift."""
    requests, count = day.requests, len(day.requests)
    is_own = random.random(count) < (_DRIFTING * is_replay if day.is_greedy else 1)
    spread = 0.15 if day.is_greedy else 0.35
    lengths = requests["length"].to_numpy() + is_own * random.normal(0, spread, count)
    tokens = np.clip(np.exp(lengths), 2, 600).astype(int)
    tool = requests["tool"].to_numpy()
    is_other = is_own & (random.random(count) < (0.05 if day.is_greedy else 0.25))
    tool = np.where(is_other, random.integers(len(_TOOLS), size=count), tool)
    is_ok, calls, stream = pl.col("outcome") == "ok", pl.col("calls"), pl.col("stream")
    rows = requests.with_columns(
        **_times(random, requests, tokens, slowdown),
        output_tokens=tokens,
        outcome=np.where(random.random(count) < _FAILING, "cancelled", "ok"),
        tools=_TOOLS[tool],
        invalid=is_own & (random.random(count) < 0.01),
        version=is_own * random.integers(1, 2**62, count),
    ).with_columns(
        pl.when(stream & is_ok).then(pl.col("ttft_s", "tpot_s", "gap_s")),
        id=pl.col("id") + ("-again" if is_replay else ""),
        replay_of=pl.when(is_replay).then("id"),
        prompt_hash="id",
        size=pl.col("prompt_tokens").cast(float),
        model=pl.lit("m"),
        temperature=pl.lit(0.0 if day.is_greedy else 1.0),
        finish_reason=pl.when(calls)
        .then(pl.lit("tool_calls"))
        .when(pl.col("output_tokens") == 600)
        .then(pl.lit("length"))
        .otherwise(pl.lit("stop")),
        digest=pl.format("key-{}.{}", "id", "version"),
        tools=pl.when(calls).then("tools"),
        invalid=calls & pl.col("invalid"),
        called_tool=calls,
        calls=calls.cast(pl.Int32),
    )
    run = with_rows(rows.drop("number", "new_tokens", "length", "tool", "arrives_s", "pause_s"))
    replay = Replay(load="recorded", is_greedy=False, is_of_shapes=False, scale="1")
    return replace(run, models=["m"], replay=replay if is_replay else None)


def two_days(random, traffic, *, is_paired, count=1000, slowdown=1.0):
    """A day and its replay, or two days. Half of the time, every request is greedy."""
    is_greedy = bool(random.integers(2))
    day, other = (make_day(random, traffic, count, is_greedy=is_greedy) for _ in range(2))
    again = serve_day(random, day if is_paired else other, slowdown=slowdown, is_replay=is_paired)
    return serve_day(random, day), again
