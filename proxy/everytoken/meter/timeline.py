"""Everything measured of one request while it is open, and the record that follows from it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from everytoken.meter import pace
from everytoken.meter.answer import Words
from everytoken.meter.facts import Facts
from everytoken.meter.formulas import tier_of
from everytoken.meter.outcome import Error, Evidence, Outcome, decide, outcome_of
from everytoken.meter.record import Choice, CountSource, Record
from everytoken.meter.track import Backlog, Track
from everytoken.wire.reading import MAX_CHOICES, MAX_KEPT_TOKENS, REASONING, Reading, Usage
from everytoken.wire.request import CHAT, COMPLETIONS, ENDPOINTS, MESSAGES

_NO_USAGE = Usage(None, None)


def _seconds(times_us: list[int]) -> float | None:
    return min(times_us) / 1e6 if times_us else None


class Timeline:
    """Times are nanoseconds of one monotonic clock, which the caller reads."""

    __slots__ = (
        "_clock",
        "_ended_ns",
        "_finished",
        "_hands_nothing_over",
        "_prompts",
        "_queue_s",
        "_upload_ns",
        "_upload_since_ns",
        "_usage",
        "arrived_ns",
        "backlog",
        "engine_status",
        "error",
        "expected_choices",
        "facts",
        "has_error_event",
        "has_last_event",
        "held_back_ns",
        "id",
        "is_answered",
        "is_sent",
        "misses",
        "outcome",
        "status",
        "tracks",
        "words",
    )

    def __init__(self, facts: Facts, clock: Callable[[], int]) -> None:
        self.id = facts.id
        self.facts = facts
        self.arrived_ns = clock()
        self.tracks: dict[int, Track] = {}
        self.words: Words | None = None  # a tap gives a request that is traced some
        self.backlog: Backlog | None = None  # of a tap's shortcut
        self.is_sent = False  # the engine has been asked
        self.engine_status: int | None = None
        self.status: int | None = None  # as the client got it
        self.expected_choices = 1
        self.is_answered = False  # a whole answer came that has no choices to count
        self.has_error_event = self.has_last_event = False
        self.held_back_ns = 0
        self.misses = 0
        self.error: Error | None = None
        self.outcome: Outcome | None = None  # until the end
        self._clock = clock
        self._ended_ns: int | None = None
        self._finished = 0
        self._hands_nothing_over = False
        self._prompts: dict[int, int] = {}  # tokens of each prompt of a batch
        self._usage = _NO_USAGE
        self._queue_s: float | None = None
        self._upload_ns = 0
        self._upload_since_ns: int | None = None

    @contextmanager
    def uploading(self) -> Iterator[None]:
        """Around each wait for more of the request's body."""
        self._upload_since_ns = since_ns = self._clock()
        try:
            yield
        finally:
            self._upload_ns += self._clock() - since_ns
            self._upload_since_ns = None

    def catch_up(self) -> None:
        """Before anything reads the tracks or adds to them."""
        if self.backlog:
            self.backlog.enter()

    def add(self, reading: Reading, now_ns: int | None) -> None:
        """Take in one event, or without a time, a response that was not streamed."""
        self.catch_up()
        request, tracks = self.facts.request, self.tracks
        at_us = None if now_ns is None else (now_ns - self.arrived_ns) // 1000
        is_partial = reading.is_partial
        for piece in reading.pieces:
            if (track := tracks.get(piece.choice)) is None:
                if len(tracks) == MAX_CHOICES:
                    is_partial = True
                    continue
                track = tracks[piece.choice] = Track()
            if now_ns is None and not piece.finish_reason:  # the answer's end is its choices' end
                self._finished += 1
            self._finished += bool(piece.finish_reason and not track.finish_reason)
            track.add(piece, at_us)
            if piece.prompt_tokens is not None:
                prompt = piece.choice // request.n if request.endpoint == COMPLETIONS else 0
                self._prompts[prompt] = piece.prompt_tokens
        if self.words:
            self.words.add(reading.said)
        if reading.usage:
            self._add_usage(reading.usage)
        if reading.queue_s is not None:
            self._queue_s = reading.queue_s
        if reading.finding is not None and self.facts.witness:
            self.facts.witness.saw(reading.finding)
        self.misses += is_partial
        self.has_error_event |= reading.failed
        self.has_last_event |= reading.last
        if now_ns is None:
            self.is_answered |= not reading.has_choices
            self._hands_nothing_over |= reading.hands_nothing_over

    def _add_usage(self, usage: Usage) -> None:
        old = self._usage
        prompt, output = usage.prompt_tokens or 0, usage.output_tokens or 0
        cached = old.cached_tokens if usage.cached_tokens is None else usage.cached_tokens
        if (
            usage.per_choice
        ):  # each of a prompt's n choices reports that prompt, so n times too many
            prompt, output = prompt + (old.prompt_tokens or 0), output + (old.output_tokens or 0)
        self._usage = Usage(  # zeros are placeholders
            prompt_tokens=prompt or old.prompt_tokens,
            output_tokens=output or old.output_tokens,
            cached_tokens=cached,
            reasoning_tokens=usage.reasoning_tokens or old.reasoning_tokens,
            per_choice=usage.per_choice,
        )

    @property
    def has_ids(self) -> bool:
        return any(track.has_ids for track in self.tracks.values())

    @property
    def is_finished(self) -> bool:
        """Whether every choice of every prompt has ended."""
        return self._finished >= max(len(self.tracks), min(self.expected_choices, MAX_CHOICES))

    def end(self, *, failure: Error | None = None, is_delivered: bool = True) -> None:
        """Stop the clock, and have the outcome decided. `failure` is what stopped the relay."""
        reasons = (track.finish_reason for track in self.tracks.values())
        evidence = Evidence(
            failure=failure,
            engine_status=self.engine_status,
            has_error_event=self.has_error_event,
            finish_reasons=frozenset(filter(None, reasons)),
            is_whole=self.is_whole,
            has_last_event=self.has_last_event,
            is_delivered=is_delivered,
        )
        self.error = decide(evidence)
        self.outcome = outcome_of(self.error)
        self._ended_ns = self._clock()

    @property
    def is_whole(self) -> bool:
        if self.is_answered or (self.has_last_event and self.misses):  # an end may lie in a miss
            return True
        # Anthropic's SDK has no message until `message_stop`.
        needs_last = self.facts.endpoint == MESSAGES and self.facts.request.stream
        return self.is_finished and (self.has_last_event or not needs_last)

    def _count(self, seen: int) -> tuple[int, CountSource]:
        with_ids = sum(len(track.ids) + track.ids_unkept for track in self.tracks.values())
        from_ids = 0 < seen == with_ids
        usage = self._usage.output_tokens
        # Until the end, usage may be a running count of one choice, so it can only raise ours.
        if usage is None or (from_ids and usage == seen) or (self.outcome != "ok" and usage < seen):
            return seen, "ids" if from_ids else "chunks"
        return usage, "usage"

    def _prompt_tokens(self) -> int | None:
        usage = self._usage
        if usage.prompt_tokens is not None and (self.outcome == "ok" or not self._prompts):
            return round(usage.prompt_tokens / (self.facts.request.n if usage.per_choice else 1))
        return sum(self._prompts.values()) if self._prompts else None

    def _choices(self, seen: int, counted: int, source: CountSource) -> list[Choice]:
        saw_all = pace.saw_nearly_all(seen, counted)
        hides = self.facts.request.hides_reasoning
        choices = []
        for index, track in sorted(self.tracks.items()):
            is_alone = len(self.tracks) == 1
            tokens = counted if is_alone else track.tokens
            choice = Choice(index=index, output_tokens=tokens, finish_reason=track.finish_reason)
            choice.gaps_observed = saw_all
            if self.outcome == "ok":
                is_counted = source == "ids" or (source == "usage" and (is_alone or saw_all))
                reasoned = bool(self._usage.reasoning_tokens) and REASONING not in track.kinds
                choice.tpot_s = pace.observed_tpot_s(
                    track,
                    tokens=tokens if is_counted else None,
                    saw_all=saw_all,
                    hid_reasoning=hides or reasoned,
                )
            choices.append(choice)
        return choices

    def _is_output_unknown(self, counted: int) -> bool:
        """An answer that is not streamed shows nothing until it is whole."""
        may_have_run = self.is_sent and self.engine_status in (None, 200)
        is_unseen = not counted and self._usage.prompt_tokens is None
        is_generation = self.facts.endpoint in ENDPOINTS and not self.facts.request.stream
        return bool(self.outcome) and may_have_run and is_unseen and is_generation

    def _is_usage_missing(self) -> bool:
        """A stream of choices owes usage only if its client asks, or a capture does."""
        facts = self.facts
        is_optional = facts.request.stream and facts.endpoint in (CHAT, COMPLETIONS)
        is_asked = facts.request.asks_usage or bool(facts.capture and facts.request.may_add_usage)
        is_owed = facts.endpoint in ENDPOINTS and (is_asked or not is_optional)
        return is_owed and self.outcome == "ok" and self._usage.output_tokens is None

    def _leg(self, output_tokens: int) -> str | None:
        """A prefill leg is not billed, so a client's word alone does not make one."""
        request = self.facts.request
        if request.leg != "prefill":
            return request.leg
        is_bare = request.endpoint in (CHAT, COMPLETIONS) and not request.stream
        is_handed_over = self.outcome == "ok" and not (self._hands_nothing_over or self.misses)
        return "prefill" if is_bare and is_handed_over and output_tokens <= request.n else None

    def snapshot(self, *, chunks: bool = True) -> Record:
        """The request so far, or after `end`, the final record."""
        self.catch_up()
        facts, tracks = self.facts, self.tracks.values()
        seen = sum(track.tokens for track in tracks)
        output_tokens, source = self._count(seen)
        prompt_tokens = self._prompt_tokens()
        ended_ns = self._clock() if self._ended_ns is None else self._ended_ns
        since_ns = ended_ns if self._upload_since_ns is None else self._upload_since_ns
        is_kept = seen <= MAX_KEPT_TOKENS and not any(track.ids_unkept for track in tracks)
        is_unsent = bool(self.outcome) and not self.is_sent
        record = Record(
            id=self.id,
            started_at=facts.started_at,
            endpoint=facts.endpoint,
            model=facts.model,
            stream=facts.request.stream,
            outcome=self.outcome,
            status=self.status,
            duration_s=(ended_ns - self.arrived_ns) // 1000 / 1e6,
            ttft_s=_seconds([track.at_us[0] for track in tracks if track.at_us]),
            first_answer_s=_seconds([at for track in tracks for at in track.answer_times_us()]),
            upload_s=(self._upload_ns + ended_ns - since_ns) // 1000 / 1e6,
            held_back_s=self.held_back_ns // 1000 / 1e6,
            prompt_tokens=prompt_tokens,
            tier=tier_of(prompt_tokens),
            output_tokens=output_tokens,
            silent_tokens=sum(track.silent_tokens for track in tracks),
            count_source=source,
            ids_complete=source == "ids" and is_kept and not self.misses,
            prompt_hash=facts.request.prompt_hash,
            misses=self.misses,
            error=self.error,
            unsent=is_unsent,
            output_unknown=self._is_output_unknown(output_tokens),
            usage_missing=self._is_usage_missing(),
            # vLLM counts what another engine sent it as cached.
            cached_tokens=None if facts.request.leg == "decode" else self._usage.cached_tokens,
            queue_s=self._queue_s,
            fingerprint=facts.request.fingerprint,
            tenant=facts.tenant,
            session=facts.session,
            labels=facts.labels,
            instance=facts.instance,
            engine=facts.engine,
            capture=facts.capture,
            replay_of=facts.replay_of,
            steps_tag=facts.steps_tag,
            temperature=facts.request.temperature,
            max_tokens=facts.request.max_tokens,
            max_model_len=facts.max_model_len,
            engine_tokens=0 if is_unsent and facts.request.is_read else None,
            leg=self._leg(output_tokens),
            choices=self._choices(seen, output_tokens, source),
        )
        for _ in self.describe(record) if chunks else ():
            pass
        return record

    def describe(self, record: Record) -> Iterator[None]:
        """Give a snapshot its chunks, ids and digests, in steps, unless they are too many."""
        if self.words and record.outcome == "ok" and not self.misses:
            for choice in record.choices:
                yield from self.words.describe(choice, self.facts.request, self.facts.answer_key)
        if sum(track.tokens for track in self.tracks.values()) <= MAX_KEPT_TOKENS:
            for choice in record.choices:
                yield from self.tracks[choice.index].describe(choice)
