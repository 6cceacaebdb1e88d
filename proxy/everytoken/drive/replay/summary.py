"""What a replay did, and how like the recording it was. Memory does not grow with the requests."""

import math
from collections import Counter

import msgspec

from everytoken.drive.replay.options import Options, Skip
from everytoken.drive.replay.recording import Outgoing, Recording
from everytoken.drive.replay.tokens import scaled
from everytoken.drive.replay.trace_file import TraceFile
from everytoken.meter.record import Record
from everytoken.store.replayed import LATE, STOPPED, UNLIKE, UNLIKE_CAUSES

_LATE_S = 0.05  # past this at P99, the replayer has changed the load
_STEP = 1.005  # between a histogram's buckets
_SMALLEST_S = 1e-6
_UNLIKE = 0.10


class Figure(msgspec.Struct):
    recorded: float | None
    replayed: float | None

    @property
    def change(self) -> float | None:
        return self.replayed / self.recorded - 1 if self.recorded and self.replayed else None


class Fidelity(msgspec.Struct, kw_only=True):
    """Over the requests that ended `ok` both times; concurrency, over all that were sent."""

    requests: int
    prompt_tokens: Figure  # means
    output_tokens: Figure
    cached_tokens: Figure
    concurrency: Figure
    ttft_p50_s: Figure
    same_prompt_length: int  # requests
    same_output_length: int


class Summary(msgspec.Struct, kw_only=True):
    schema: int = 1
    recording: str
    url: str
    out: str
    capture: list[str]
    load: str
    sample: float | None
    recorded_replicas: int
    replicas: int
    requests: int  # chosen from the recording
    sent: int
    stopped: int  # of those, still open at an interruption
    outcomes: dict[str, int]
    skipped: dict[str, int]
    without_ids: int
    unlike: dict[str, int]  # requests that did not load the engine as recorded, by cause
    interrupted: bool
    duration_s: float
    late_p99_s: float | None
    kept_up: bool
    fidelity: Fidelity
    notes: list[str]
    warnings: list[str]


class _Times:
    """Percentiles to within half a percent."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()

    def add(self, time_s: float) -> None:
        self._counts[round(math.log(max(time_s, _SMALLEST_S), _STEP))] += 1

    def percentile(self, share: float) -> float | None:
        left = share * self._counts.total()
        for bucket, count in sorted(self._counts.items()):
            if (left := left - count) <= 0:
                return _STEP**bucket
        return None


class _Side:
    def __init__(self) -> None:
        self.prompt_tokens = self.output_tokens = 0
        self.cached_tokens: int | None = None  # vLLM 0.18.1 leaves a count of 0 out
        self.ttft = _Times()
        self.busy_s = 0.0
        self.first_s, self.last_s = math.inf, -math.inf

    def add_time(self, started_at: float, duration_s: float) -> None:
        self.busy_s += duration_s
        self.first_s = min(self.first_s, started_at)
        self.last_s = max(self.last_s, started_at + duration_s)

    @property
    def span_s(self) -> float:
        return max(0.0, self.last_s - self.first_s)

    @property
    def concurrency(self) -> float | None:
        return self.busy_s / self.span_s if self.busy_s and self.span_s else None


class Tally:
    def __init__(self, *, scale: float) -> None:
        self._scale = scale
        self.outcomes: Counter[str] = Counter()
        self.skipped: Counter[Skip] = Counter()
        self.open = 0
        self.failed = 0  # of those that were ok when recorded
        self._late = _Times()
        self._recorded, self._replayed = _Side(), _Side()
        self._paired = self._same_prompt = self._same_output = 0
        self._sampled = self._without_ids = self._marked = self._scrubbed = self._stopped = 0
        self._unlike: Counter[str] = Counter()
        self._new_failures: Counter[str] = Counter()

    @property
    def done(self) -> int:
        return self.outcomes.total() + self.skipped.total()

    def add(self, outgoing: Outgoing, record: Record, *, late_s: float | None) -> None:
        entry = outgoing.entry
        self.outcomes[str(record.outcome)] += 1
        self._sampled += outgoing.is_sampled
        self._without_ids += outgoing.lacks_ids
        self._marked += outgoing.is_marked
        self._scrubbed += entry.is_scrubbed
        labels = record.labels or {}
        self._stopped += STOPPED in labels
        if UNLIKE in labels:
            self._unlike[labels[UNLIKE]] += 1
        if late_s is not None:
            self._late.add(late_s)
        self._recorded.add_time(entry.started_at, entry.duration_s)
        self._replayed.add_time(record.started_at, record.duration_s)
        if entry.outcome == "ok" and record.outcome != "ok" and STOPPED not in labels:
            self.failed += 1
            self._new_failures[f"{record.outcome} with status {record.status}"] += 1
        if entry.outcome != "ok" or record.outcome != "ok":
            return
        if self._scale != 1:
            entry = msgspec.structs.replace(
                entry,
                prompt_tokens=scaled(entry.prompt_tokens or 0, self._scale),
                output_tokens=scaled(entry.output_tokens, self._scale),
                cached_tokens=entry.cached_tokens and scaled(entry.cached_tokens, self._scale),
            )
        self._paired += 1
        self._same_prompt += entry.prompt_tokens == record.prompt_tokens
        self._same_output += entry.output_tokens == record.output_tokens
        for side, request in ((self._recorded, entry), (self._replayed, record)):
            side.prompt_tokens += request.prompt_tokens or 0
            side.output_tokens += request.output_tokens
            if request.cached_tokens is not None:
                side.cached_tokens = (side.cached_tokens or 0) + request.cached_tokens
            if request.ttft_s is not None:
                side.ttft.add(request.ttft_s)

    def _fidelity(self) -> Fidelity:
        def means(*totals: int | None) -> Figure:
            return Figure(
                *(t / self._paired if self._paired and t is not None else None for t in totals)
            )

        old, new = self._recorded, self._replayed
        return Fidelity(
            requests=self._paired,
            prompt_tokens=means(old.prompt_tokens, new.prompt_tokens),
            output_tokens=means(old.output_tokens, new.output_tokens),
            cached_tokens=means(old.cached_tokens, new.cached_tokens),
            concurrency=Figure(old.concurrency, new.concurrency),
            ttft_p50_s=Figure(old.ttft.percentile(0.5), new.ttft.percentile(0.5)),
            same_prompt_length=self._same_prompt,
            same_output_length=self._same_output,
        )

    def _notes(self, recording: Recording, options: Options) -> list[str]:
        notes = [f"{n:,} skipped, since they {skip.value}" for skip, n in self.skipped.items()]
        if recording.modes["shape"]:
            notes.append(
                "shapes are sent as made-up tokens, so only completion and speed can be judged, "
                "and the gain from speculation is misstated"
            )
        if self._without_ids:
            notes.append(
                f"{self._without_ids:,} gave no ids when recorded: they have their lengths, "
                "and the prefixes that they share are an estimate"
            )
        if self._scrubbed:
            notes.append(f"{self._scrubbed:,} are sent without a credential that they had")
        if self._marked:
            notes.append(
                f"{self._marked:,} have a short mark before their system text, since this "
                "engine's /v1/messages takes no cache_salt"
            )
        if options.scale != 1:
            notes.append(
                f"all {self.outcomes.total():,} were scaled to {options.scale:g} of their length, "
                "and so are the recorded means"
            )
        if self._sampled:
            notes.append(
                f"{self._sampled:,} do not set temperature 0, so their answers may differ by "
                "chance; to compare answers, replay with --greedy at both engines"
            )
        return notes

    def _warnings(self, fidelity: Fidelity, options: Options, *, is_mooncake: bool) -> list[str]:
        warnings = [
            f"{count:,} that were ok when recorded ended as {how}"
            for how, count in self._new_failures.most_common(3)
        ]
        warnings += [f"{n:,} requests {UNLIKE_CAUSES[cause]}" for cause, n in self._unlike.items()]
        if is_mooncake or options.scale != 1:
            return warnings
        if abs(fidelity.prompt_tokens.change or 0) > _UNLIKE:
            warnings.append("prompt lengths differ: has the tokenizer or chat template changed?")
        old, new = fidelity.cached_tokens.recorded, fidelity.cached_tokens.replayed
        margin = _UNLIKE * max(old or 0, _UNLIKE * (fidelity.prompt_tokens.recorded or 0))
        if old is not None and new is not None and new > old + margin:
            warnings.append(
                "the engine had more in its cache than when recorded, which flatters it; "
                "if it has seen these requests, restart it"
            )
        elif old and (new or 0) < old - margin and fidelity.requests and not self._unlike:
            warnings.append(
                "the engine reported fewer cached tokens than when recorded: its cache is colder, "
                "smaller or off, or it lacks --enable-prompt-tokens-details"
            )
        return warnings

    def summary(
        self,
        recording: Recording,
        options: Options,
        *,
        url: str,
        out: str,
        interrupted: bool,
        engines: int,
        unlike: list[str],
        notes: list[str],
    ) -> Summary:
        fidelity, late_s = self._fidelity(), self._late.percentile(0.99)
        warnings = self._warnings(fidelity, options, is_mooncake=isinstance(recording, TraceFile))
        warnings += unlike
        kept_up = late_s is None or late_s <= _LATE_S
        if not kept_up:
            warnings.append(LATE)
        if interrupted:
            warnings.append(
                f"interrupted: {recording.index.requests - self.done:,} were not yet sent, "
                f"and {self._stopped:,} were still open"
            )
        return Summary(
            recording=recording.name,
            url=url,
            out=out,
            capture=sorted(recording.modes),
            load=options.load,
            sample=options.sample,
            recorded_replicas=recording.replicas,
            replicas=engines,
            requests=recording.index.requests,
            sent=self.outcomes.total(),
            stopped=self._stopped,
            outcomes=dict(self.outcomes.most_common()),
            skipped={skip.name.lower(): count for skip, count in self.skipped.items()},
            without_ids=self._without_ids,
            unlike=dict(self._unlike),
            interrupted=interrupted,
            duration_s=self._replayed.span_s,
            late_p99_s=late_s,
            kept_up=kept_up,
            fidelity=fidelity,
            notes=[*self._notes(recording, options), *notes],
            warnings=[*recording.index.warnings, *warnings],
        )
