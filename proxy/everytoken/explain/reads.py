"""Whose prompt the engine was reading in each slow step.

vLLM reads prompts in turn, and a prompt's last step gives its first token. So a step belongs to
the requests that got their first token from it, and to the next in line if the steps stay slow
until that one's first token. A request that arrived after a step began is not in it. Under a
prefill threshold prompts are read side by side, which shows in the steps' lengths.

A prompt that has no trace is in no line. Where steps show one, those that were read with it get
only what their tokens take in other steps, and the rest is nobody's.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from everytoken.explain.curve import Bools, Curve, Floats, Ints, ratio, sum_by
from everytoken.explain.scene import Scene
from everytoken.explain.steps import Steps, jitter

_FITTING_ROUNDS = 12
_FULL_STEP_SPREAD = 4.0
_SIDE_BY_SIDE_READS = 8
_SIDE_BY_SIDE_STEPS = 1.3  # times as long as any in which the longer prompt was read alone
_RATE_READS = 3  # so many reads of known size show how fast the engine reads
_RATE_MARGIN = 6.0
_BESIDE_HIDDEN_MARGIN = 1.25  # or so much, in a step that read something else as well
_SURELY_CACHED, _LIKELY_CACHED = 0.6, 0.9  # of the time that a prompt's length would take
_CONTEXT_TOKENS = 16_384  # attention makes each token dearer, by about once more at this depth


@dataclass(frozen=True)
class Line:
    """Prompts that waited to be read. A stream that resumes after a pause may be read again."""

    owner: Ints
    since: Floats
    until: Floats  # the token that ended the wait
    tokens: Floats  # uncached if `is_exact`, and otherwise at most so many; NaN if unknown
    is_exact: Bools
    is_again: Bools


@dataclass(frozen=True)
class Reads:
    """In order, and without overlap: a step that read several prompts is divided among them."""

    owner: Ints
    start: Floats
    end: Floats
    is_again: Bools
    steps: Steps
    seconds_a_token: float  # NaN if no read showed it
    read_by: Floats  # for each request: its first token, estimated if unseen; NaN if never read
    most_s: Floats  # for each request: the longest that reading its prompt could take
    hidden: Curve  # above 0 in the steps that a prompt's tokens explain only in part

    @cached_property
    def seconds(self) -> Floats:
        """For each request: all of its reads."""
        return sum_by(self.owner, self.end - self.start, len(self.read_by))

    @cached_property
    def reading(self) -> Curve:
        return Curve.of(self.start, self.end)


def slack(pace: Floats) -> Floats:
    """What a request waits on an engine with nothing in its way: to be parsed, and for a step."""
    return 3 * pace + 0.1


def long_step_s(pace: Floats) -> Floats:
    """A step so long read a good part of a prompt: it is no swing of the pace."""
    return 4 * pace + slack(pace)


def uncached(scene: Scene) -> Floats:
    rows = scene.rows
    tokens: Floats = np.maximum(1, rows["prompt_tokens"] - np.nan_to_num(rows["cached_tokens"]))
    return tokens


def _line(scene: Scene, is_pause: Bools, read_by: Floats) -> Line:
    gaps = scene.gaps
    resumed = is_pause & scene.is_witness[gaps.owner] & ~gaps.is_tail
    new = np.flatnonzero(~np.isnan(read_by))
    again = gaps.owner[resumed]
    is_again = np.arange(len(new) + len(again)) >= len(new)
    owner = np.append(new, again)
    so_far = scene.rows["prompt_tokens"][again] + scene.rows["chunks"][again]
    return Line(
        owner=owner,
        since=np.append(scene.arrived[new], gaps.start[resumed]),
        until=np.append(read_by[new], gaps.end[resumed]),
        tokens=np.append(uncached(scene)[new], so_far),
        is_exact=~np.isnan(scene.rows["cached_tokens"][owner]) & ~is_again,
        is_again=is_again,
    )


def _pairs(line: Line, steps: Steps) -> tuple[Ints, Ints]:
    """Each step with each place in the line that it may have read, in the order of reading."""
    step_of, is_inside = steps.holding(line.until)
    turns = step_of - np.where(is_inside, 0, 0.5)
    # Prompts that arrive together may reach the engine in any order. If they also end together,
    # a far shorter one came second, since ahead of the long one it would have ended sooner.
    tokens, most = np.nan_to_num(line.tokens), np.zeros(len(steps.end))
    np.maximum.at(most, step_of, tokens)
    lag_s = jitter(steps.pace[step_of]) * (tokens < most[step_of] / 4)
    order = np.lexsort((line.since + lag_s, turns))
    margin = np.maximum(2 * steps.pace, (steps.end - steps.start) / 10)
    in_time = np.where(steps.is_blind, steps.end - steps.pace / 2, steps.start + margin)
    finishing = order[(is_inside & (line.since <= in_time[step_of]))[order]]

    every: Ints = np.arange(len(steps.end))
    behind = np.searchsorted(turns[order], every, side="right")
    every, behind = every[behind < len(order)], behind[behind < len(order)]
    # If short prompts may overtake, the next to finish has not arrived. Then it is the oldest.
    by_age = np.argsort(line.since)
    oldest = by_age[np.minimum.accumulate(np.argsort(by_age)[order][::-1])[::-1]]
    has_arrived = line.since[order[behind]] <= in_time[every]
    following = np.where(has_arrived, order[behind], oldest[behind])
    ahead_s = line.until[following] - steps.end[every]
    at_pace_s = ahead_s - Curve.of(steps.start, steps.end).area(
        steps.end[every], line.until[following]
    )
    goes_on = (line.since[following] <= in_time[every]) & (at_pace_s <= slack(steps.pace[every]))

    step = np.append(step_of[finishing], every[goes_on])
    place = np.append(finishing, following[goes_on])
    # A step that leaves a prompt unfinished is full, so about as long as that prompt's others.
    # Far shorter ones in a row are a large batch's pace, while the prompt waits for a place.
    length = np.where(steps.is_blind, 0, steps.end - steps.start)[step]
    longest = np.zeros(len(order))
    np.maximum.at(longest, place, length)
    is_pace = steps.is_steady[step] & (length < longest[place] / _FULL_STEP_SPREAD)
    kept = np.flatnonzero(~is_pace | (np.arange(len(step)) < len(finishing)))
    beside = _beside(line, steps, step[kept], place[kept], order=order, in_time=in_time)
    step, place = np.append(step[kept], beside[0]), np.append(place[kept], beside[1])
    by_step = np.argsort(step, kind="stable")
    return step[by_step], place[by_step]


def _beside(
    line: Line, steps: Steps, step: Ints, place: Ints, *, order: Ints, in_time: Floats
) -> tuple[Ints, Ints]:
    """More pairs: longer prompts that waited, and whose own steps were then far shorter.

    Read in turn, each prompt would fill its steps alike, and a shorter one could not take longer.
    """
    length = np.where(steps.is_blind, 0, steps.end - steps.start)[step]
    size = len(order)
    is_alone = (np.bincount(step, minlength=len(steps.end))[step] == 1) & (length > 0)
    longest = np.zeros(size)
    np.maximum.at(longest, place[is_alone], length[is_alone])
    # One short step is all that a cached prompt needs.
    is_shown = (np.bincount(place[is_alone], minlength=size) > 1) | (line.is_exact & (longest > 0))
    slow = Curve.of(steps.start, steps.end)
    turn = np.argsort(order)[place]
    taken = step * size + place
    found = [np.zeros(0, np.int64)]
    for ahead in range(1, _SIDE_BY_SIDE_READS):
        other = order[np.minimum(turn + ahead, size - 1)]
        fits = is_shown[other] & (line.since[other] <= in_time[step])
        fits &= length >= _SIDE_BY_SIDE_STEPS * longest[other]
        fits &= line.tokens[other] >= line.tokens[place]
        since, until = steps.end[step], line.until[other]
        fits &= (until > since) & (
            until - since - slow.area(since, until) <= slack(steps.pace[step])
        )
        found.append((step * size + other)[fits])
    more = np.setdiff1d(np.concatenate(found), taken)
    return more // max(1, size), more % max(1, size)


def _seconds_a_token(seconds: Floats, tokens: Floats, most_s: Floats) -> float:
    """Weighted by time, so that cached prompts, which take none, have no say."""
    shown = (seconds > 0) & (seconds <= most_s) & (tokens > 0)
    if not shown.any():
        return np.nan
    rates = seconds[shown] / tokens[shown]
    order = np.argsort(rates)
    weights = np.cumsum(seconds[shown][order])
    return float(rates[order][np.searchsorted(weights, weights[-1] / 2)])


def _most_s(tokens: Floats, pace: Floats) -> Floats:
    """No engine reads fewer than four tokens in the time of a decode step."""
    return np.where(np.isnan(tokens), np.inf, tokens * pace / 4 + slack(pace))


def _allow_for_the_cache(
    needs: Floats, line: Line, *, step: Ints, place: Ints, extra: Floats
) -> Floats:
    """A prompt that was read far too fast for its length was cached, and needed little.

    One that was a little too fast, and fits worse than those that it was read with, gets what
    they leave of its steps.
    """
    places, count = len(needs), step.max(initial=0) + 1
    fit = np.where(line.is_exact, np.inf, ratio(sum_by(place, extra, places), needs))
    worst = np.full(count, np.inf)
    np.minimum.at(worst, step, fit[place])
    is_worst = sum_by(place, (fit[place] > worst[step]).astype(float), places) == 0
    is_cached = (fit < _SURELY_CACHED) | (is_worst & (fit < _LIKELY_CACHED))
    is_shared = sum_by(step, is_cached[place].astype(float), count)[step] > 0
    unmet = np.maximum(0, needs - sum_by(place, extra * ~is_shared, places)) * ~is_cached
    left = np.maximum(extra / 8, extra - sum_by(step, unmet[place], count)[step])
    left = np.where(fit[place] < _SURELY_CACHED, extra / 8, left)
    return np.where(is_cached, sum_by(place, left, places), needs)


def _joins_a_hidden_read(line: Line, steps: Steps, *, step: Ints, place: Ints) -> Bools:
    """For each place: whether its steps were about as slow before it came, with nobody in line."""
    places, length = len(line.owner), np.where(steps.is_blind, 0, steps.end - steps.start)
    longest, first = np.zeros(places), np.full(places, len(length) - 1)
    np.maximum.at(longest, place, length[step])
    np.minimum.at(first, place, step)
    earliest = np.full(len(length), np.inf)
    np.minimum.at(earliest, step, line.since[place])
    is_nobodys = (earliest > steps.start + slack(steps.pace)) & (length > 0)
    nobodys = Curve.of(steps.start[is_nobodys], steps.end[is_nobodys])
    start, least_s = steps.start[first], long_step_s(steps.pace[first])
    follows = nobodys.area(start - least_s, start) > least_s - steps.pace[first]
    follows &= length[(first - 1).clip(0)] >= longest / 2
    joins: Bools = (is_nobodys[first] & (length[first] >= least_s)) | (follows & (longest > 0))
    return joins


def _share_out(scene: Scene, line: Line, steps: Steps, read_by: Floats) -> Reads:
    steps = steps.cut_at(line.until)
    step, place = _pairs(line, steps)
    places, count = len(line.owner), len(steps.end)
    earliest = np.full(count, np.inf)
    np.minimum.at(earliest, step, line.since[place])
    length = (steps.end - np.where(steps.is_blind, earliest, -np.inf).clip(steps.start))[step]
    extra = np.maximum(length - steps.pace[step], length / 10)

    def shares(weights: Floats) -> Floats:
        return ratio(weights[place], sum_by(step, weights[place], count)[step])

    most_s = _most_s(line.tokens, scene.pace[line.owner])
    is_sized = ~np.isnan(line.tokens)
    guess = np.where(
        is_sized, line.tokens, np.median(line.tokens[is_sized]) if is_sized.any() else 1
    )
    # A step that also read a prompt of unknown length shows no speed.
    is_mixed = sum_by(step, (~is_sized[place]).astype(float), count)[step] > 0
    guessed_s = sum_by(place, extra * shares(guess), places)
    guessed_s *= sum_by(place, is_mixed.astype(float), places) == 0
    rate = _seconds_a_token(guessed_s, line.tokens, most_s)

    # Fit each step's shares so that every prompt takes time in proportion to its tokens.
    open_s = sum_by(place, extra, places)
    needs = np.where(is_sized, line.tokens * rate, open_s) if rate > 0 else guess
    if rate > 0:
        needs = _allow_for_the_cache(needs, line, step=step, place=place, extra=extra)
    weights = needs
    for _ in range(_FITTING_ROUNDS):
        weights = weights * ratio(needs, sum_by(place, extra * shares(weights), places))
    seconds = length * shares(weights)

    work = line.tokens * (1 + scene.rows["prompt_tokens"][line.owner] / _CONTEXT_TOKENS)
    slack_s = slack(scene.pace[line.owner])
    taken_s = sum_by(place, seconds * ratio(extra, length), places)
    if np.count_nonzero(shown := line.is_exact & is_sized & (taken_s > 0)) >= _RATE_READS:
        usual = np.median(taken_s[shown] / work[shown])
        most_s = np.fmin(most_s, _RATE_MARGIN * usual * work + slack_s)
    is_joined = (taken_s > most_s) | _joins_a_hidden_read(line, steps, step=step, place=place)
    is_joined &= is_sized
    rate = _seconds_a_token(taken_s * ~is_joined, line.tokens, most_s) if is_joined.any() else rate
    likely_s = _BESIDE_HIDDEN_MARGIN * np.nan_to_num(rate) * work + slack_s
    most_s = np.where(is_joined, np.fmin(most_s, likely_s), most_s)
    seconds *= np.minimum(1, ratio(most_s, taken_s))[place]
    hidden = np.unique(step[(taken_s > most_s + slack_s)[place] & ~steps.is_blind[step]])

    so_far = np.cumsum(seconds)
    end = steps.end[step] - (so_far[np.searchsorted(step, step, side="right") - 1] - so_far)
    start = np.where(steps.is_blind[step], line.since[place], -np.inf).clip(end - seconds)
    kept = end > start
    most_by_request = _most_s(uncached(scene), scene.pace)
    most_by_request[line.owner[~line.is_again]] = most_s[~line.is_again]
    return Reads(
        owner=line.owner[place[kept]],
        start=start[kept],
        end=end[kept],
        is_again=line.is_again[place[kept]],
        steps=steps,
        seconds_a_token=rate,
        read_by=read_by,
        most_s=most_by_request,
        hidden=Curve.of(steps.start[hidden], steps.end[hidden]),
    )


def dropped_at(scene: Scene, steps: Steps) -> Floats:
    """The engine drops a request only when the step ends."""
    leaving = np.minimum(np.searchsorted(steps.end, scene.ended), len(steps.end) - 1)
    lag_s = 2 * scene.pace * (scene.rows["output_tokens"] > 0)  # after its last token
    is_cut = ~steps.is_blind[leaving] & (steps.start[leaving] + lag_s < scene.ended)
    return np.where(is_cut, steps.end[leaving], scene.ended)


def _estimate_unseen(scene: Scene, steps: Steps, rate: float) -> Floats:
    """First tokens, with those of unstreamed and abandoned requests placed by order of arrival."""
    unseen = ~scene.is_timed & scene.rows["is_served"]
    need_s = uncached(scene) * rate
    later_first = np.fmin.accumulate(np.append(scene.first, np.inf)[::-1])[::-1][1:]
    served_at = np.where(scene.rows["is_served"], scene.arrived, np.inf)
    next_arrival = np.minimum.accumulate(np.append(served_at, np.inf)[::-1])[::-1][1:]
    last = len(steps.end) - 1
    breaks = (steps.start[1:] - steps.end[:-1] > steps.pace[1:] / 2) | steps.is_blind[1:]
    run_ends = np.append(np.flatnonzero(breaks), last)

    def step_at(times: Floats) -> Ints:
        return np.minimum(np.searchsorted(steps.end, times), last)

    read_by, gone = scene.first, dropped_at(scene, steps)
    for _ in range(3):  # each round places those that wait behind the last round's
        turn = np.fmax(scene.arrived, np.append(np.nan, np.fmax.accumulate(read_by)[:-1]))
        step = step_at(turn + jitter(scene.pace))
        has_begun = ~steps.is_blind[step] & (steps.start[step] + 2 * scene.pace < scene.arrived)
        step = np.minimum(step + has_begun, last)
        turn = np.where(has_begun, np.maximum(turn, steps.end[step - 1]), turn)
        # Slow steps are its own until they stop, or a later prompt could have taken over.
        run_end = steps.end[run_ends[np.searchsorted(run_ends, step)]]
        own_end = steps.end[step_at(np.fmax(turn + 0.9 * need_s, next_arrival))]
        own_end = np.where(np.isnan(need_s), np.inf, np.maximum(own_end, steps.end[step]))
        is_felt = steps.start[step] <= turn + slack(scene.pace)
        estimate = np.where(is_felt, np.minimum(run_end, own_end), turn)
        estimate = np.where(is_felt & steps.is_blind[step], turn + need_s, estimate)
        estimate = np.minimum(estimate, np.minimum(later_first, gone))
        read_by = np.where(unseen & (turn < scene.ended), estimate, scene.first)
    return read_by


def find_reads(scene: Scene, steps: Steps, is_pause: Bools) -> Reads:
    reads = _share_out(scene, _line(scene, is_pause, scene.first), steps, scene.first)
    if (scene.is_timed | ~scene.rows["is_served"]).all():
        return reads
    read_by = _estimate_unseen(scene, reads.steps, reads.seconds_a_token)
    return _share_out(scene, _line(scene, is_pause, read_by), steps, read_by)
