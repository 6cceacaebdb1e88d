"""Everything measured of one request while it is open, and the record that follows from it."""

from collections import defaultdict
from collections.abc import Callable

from everytoken.meter.formulas import UNKNOWN, tier_of, time_per_output_token
from everytoken.meter.record import Choice, CountSource, Outcome, Record
from everytoken.meter.track import Track
from everytoken.wire.reading import Reading
from everytoken.wire.request import COMPLETIONS, Request

_OUTCOME_OF_FINISH: dict[str | None, Outcome] = {"error": "engine_error", "abort": "truncated"}


def _seconds(times_us: list[int]) -> float | None:
    return min(times_us) / 1e6 if times_us else None


class Timeline:
    """Times are nanoseconds of one monotonic clock, which the caller reads."""

    __slots__ = (
        "_clock",
        "_failed",
        "_prompts",
        "_started_at",
        "_usage_output",
        "_usage_prompt",
        "arrived_ns",
        "held_back_ns",
        "id",
        "misses",
        "model",
        "request",
        "status",
        "tracks",
    )

    def __init__(
        self, request_id: str, endpoint: str, started_at: float, clock: Callable[[], int]
    ) -> None:
        self.id = request_id
        self.request = Request(endpoint)
        self.model = UNKNOWN
        self.status: int | None = None
        self.arrived_ns = clock()
        self.held_back_ns = 0
        self.misses = 0
        self.tracks: defaultdict[int, Track] = defaultdict(Track)
        self._clock = clock
        self._started_at = started_at
        self._prompts: dict[int, int] = {}  # tokens of each prompt of a batch
        self._usage_prompt: float | None = None
        self._usage_output: int | None = None
        self._failed = False

    def add(self, reading: Reading, now_ns: int | None) -> None:
        """Take in one event, or without a time, a response that was not streamed."""
        request = self.request
        for piece in reading.pieces:
            track = self.tracks[piece.choice]
            if now_ns is None:
                track.add_untimed(piece.ids)
            else:
                track.add_chunk((now_ns - self.arrived_ns) // 1000, piece.kind, piece.ids)
            if piece.finish_reason:
                track.finish_reason = piece.finish_reason[:64].encode(errors="replace").decode()
            if piece.prompt_tokens is not None:
                prompt = piece.choice // request.n if request.endpoint == COMPLETIONS else 0
                self._prompts[prompt] = piece.prompt_tokens
        if usage := reading.usage:
            if usage.per_choice:  # each of a prompt's n choices reports that prompt
                share = (usage.prompt_tokens or 0) / request.n
                self._usage_prompt = (self._usage_prompt or 0) + share
                self._usage_output = (self._usage_output or 0) + (usage.output_tokens or 0)
            else:  # zeros are placeholders
                self._usage_prompt = usage.prompt_tokens or self._usage_prompt
                self._usage_output = usage.output_tokens or self._usage_output
        self._failed |= reading.failed

    @property
    def has_ids(self) -> bool:
        return any(track.ids for track in self.tracks.values())

    @property
    def is_finished(self) -> bool:
        """Whether every choice has given its finish reason."""
        tracks = self.tracks.values()
        return len(tracks) >= self.request.n and all(track.finish_reason for track in tracks)

    @property
    def reported_failure(self) -> Outcome | None:
        """The failure that the engine itself reported after a 200, if any."""
        if self._failed:
            return "engine_error"
        outcomes = (_OUTCOME_OF_FINISH.get(t.finish_reason) for t in self.tracks.values())
        return next(filter(None, outcomes), None)

    def _count(self, outcome: Outcome | None) -> tuple[int, CountSource]:
        seen = sum(track.tokens for track in self.tracks.values())
        from_ids = seen > 0 and seen == sum(len(track.ids) for track in self.tracks.values())
        usage = self._usage_output
        # Until the end, usage may be a running count of one choice, so it can only raise ours.
        if usage is None or (from_ids and usage == seen) or (outcome != "ok" and usage < seen):
            return seen, "ids" if from_ids else "chunks"
        return usage, "usage"

    def _prompt_tokens(self, outcome: Outcome | None) -> int | None:
        if self._usage_prompt is not None and (outcome == "ok" or not self._prompts):
            return round(self._usage_prompt)
        return sum(self._prompts.values()) if self._prompts else None

    def snapshot(self, outcome: Outcome | None = None, *, chunks: bool = True) -> Record:
        """The request so far, or with its outcome, the final record."""
        output_tokens, source = self._count(outcome)
        prompt_tokens = self._prompt_tokens(outcome)
        choices = []
        for index, track in sorted(self.tracks.items()):
            tokens = output_tokens if len(self.tracks) == 1 else track.tokens
            choice = Choice(index=index, output_tokens=tokens, finish_reason=track.finish_reason)
            if outcome == "ok" and track.at_us:
                first_s, last_s = track.at_us[0] / 1e6, track.at_us[-1] / 1e6
                choice.tpot_s = time_per_output_token(first_s, last_s, tokens)
            if chunks:
                track.describe(choice)
            choices.append(choice)
        tracks = self.tracks.values()
        return Record(
            id=self.id,
            started_at=self._started_at,
            endpoint=self.request.endpoint,
            model=self.model,
            stream=self.request.stream,
            outcome=outcome,
            status=self.status,
            duration_s=(self._clock() - self.arrived_ns) // 1000 / 1e6,
            ttft_s=_seconds([track.at_us[0] for track in tracks if track.at_us]),
            first_answer_s=_seconds([at for track in tracks for at in track.answer_times_us()]),
            held_back_s=self.held_back_ns // 1000 / 1e6,
            prompt_tokens=prompt_tokens,
            tier=tier_of(prompt_tokens),
            output_tokens=output_tokens,
            silent_tokens=sum(track.silent_tokens for track in tracks),
            count_source=source,
            ids_complete=source == "ids" and not self.misses,
            prompt_hash=self.request.prompt_hash,
            misses=self.misses,
            choices=choices,
        )
