"""What a replay meant to send, what it left out, and what it could not reproduce.

The file has a JSON value on each line: a `Plan` before the first request is sent, a `Skipped` as
each is left out, and an `Ending` last. So a replay that is killed still says what it had planned.
Requests and tenants appear only as hashes.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from everytoken.errors import UserError
from everytoken.files import read_lines, read_text
from everytoken.selection import spelt

PLAN_FILE = "replay.plan"
SUMMARY_FILE = "replay.json"
# Labels of a replay's traces.
STOPPED = "replay_stopped"  # "true": it was still open when the replay was stopped
UNLIKE = "replay_unlike"  # a key of `UNLIKE_CAUSES`: it did not load the engine as recorded
UNLIKE_CAUSES = {
    "cache": "may have had cache hits that this replay cannot give, since it lacks the earlier "
    "turn, its sampled answer, or a record of the prefix: replay at both engines, and compare "
    "those",
}
LATE = (
    "the replayer could not keep up, so the load was not the one asked for: "
    "lower --speed, or give it a core of its own"
)
_NOT_CAPTURED = (
    "were not in the capture that was replayed, as when its cap or age has deleted them: "
    "choose a period that it still holds with --since, or raise --capture-max-bytes"
)
_NOT_REACHED = "were not sent, or not answered, before the replay ended: replay to the end"


def mark_of(name: str) -> str:
    return hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:16]


def is_in_sample(share: float, *, id: str, tenant: str | None, session: str | None) -> bool:
    """The same on every run, and for every turn of a session. A larger share holds a smaller."""
    return int(mark_of(id if session is None else f"{tenant}\0{session}"), 16) < share * 2**64


class Plan(msgspec.Struct, kw_only=True, tag="plan", tag_field="kind"):
    schema: int = 1
    made_at: float  # Unix time. What the recording gained later is no part of the replay.
    since_s: float | None = None
    until_s: float | None = None
    tenants: list[str] = []  # marks; empty for all
    sample: float | None = None
    selection: str | None = None  # the four above, in words
    recorded_replicas: int = 1  # that served at the same time
    replicas: int = 1  # that the replay was sent to
    unlike: list[str] = []  # why its speed does not compare with the recording's, and what to do


class Chosen(msgspec.Struct, tag="chosen", tag_field="kind"):
    """Some of the plan's requests, as marks of their ids. There are as many lines as it takes."""

    requests: list[str]


class Skipped(msgspec.Struct, tag="skipped", tag_field="kind"):
    request: str
    why: str  # completes "3 requests ..."
    is_excused: bool = False  # no candidate is meant to get it


class Ending(msgspec.Struct, kw_only=True, tag="ending", tag_field="kind"):
    interrupted: bool = False
    kept_up: bool = True


Line = Plan | Chosen | Skipped | Ending


class Absence(msgspec.Struct, frozen=True):
    """Why a request has no trace in the replay."""

    # `outside`: the operator left it out, or it came later. `excused`: it was refused for its key.
    # `lost`: it was sent, and its trace is gone.
    kind: Literal["outside", "excused", "skipped", "not_captured", "not_reached", "lost"]
    why: str  # completes "3 requests ...", with the next step if there is one


@dataclass(frozen=True, kw_only=True)
class Replayed:
    plan: Plan | None  # None in a folder that has only a summary
    ending: Literal["finished", "interrupted", "killed"]  # `killed` may also be still running
    kept_up: bool  # if not, its speed compares with no other run's
    chosen: frozenset[str]
    skipped: dict[str, Skipped]

    def absence(
        self,
        id: str,
        *,
        started_at: float | None = None,
        duration_s: float = 0.0,
        tenant: str | None = None,
        session: str | None = None,
    ) -> Absence:
        """For a recorded request that no trace replays. Of another replay's, give only the id."""
        plan, mark = self.plan, mark_of(id)
        if plan is None:
            return Absence("not_reached", "were not replayed, and the replay does not say why")
        if skipped := self.skipped.get(mark):
            return Absence("excused" if skipped.is_excused else "skipped", skipped.why)
        if mark in self.chosen:
            return Absence("not_reached", _NOT_REACHED)
        if started_at is None:
            return Absence("not_captured", "were in one replay only: choose both alike")
        if (
            (plan.since_s is not None and started_at < plan.since_s)
            or (plan.until_s is not None and started_at >= plan.until_s)
            or (plan.tenants and mark_of(spelt(tenant)) not in plan.tenants)
            or not is_in_sample(plan.sample or 1, id=id, tenant=tenant, session=session)
        ):
            return Absence("outside", f"are outside what was replayed: {plan.selection}")
        if started_at + duration_s >= plan.made_at:
            return Absence("outside", "ended after the replay had begun")
        return Absence("not_captured", _NOT_CAPTURED)


class _Summary(msgspec.Struct):
    interrupted: bool = False
    kept_up: bool = True


def _lines(path: Path) -> Iterable[Line]:
    """Only the last line may be cut, by a kill."""
    decode, damage = msgspec.json.Decoder(Line).decode, None
    for number, text in read_lines(path):
        if damage:
            raise damage
        try:
            yield decode(text)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            damage = UserError(f"{path}, line {number}: damaged ({error})")


def _from_summary(path: Path) -> Replayed:
    try:
        summary = msgspec.json.decode(read_text(path), type=_Summary)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"{path}: not a replay's summary ({error})") from None
    return Replayed(
        plan=None,
        ending="interrupted" if summary.interrupted else "finished",
        kept_up=summary.kept_up,
        chosen=frozenset(),
        skipped={},
    )


def read_replayed(folder: Path) -> Replayed | None:
    """None if the folder has neither file. Then nothing says that a replay in it was whole."""
    path = folder / PLAN_FILE
    if not path.is_file():
        return _from_summary(folder / SUMMARY_FILE) if (folder / SUMMARY_FILE).is_file() else None
    plan, ending = None, None
    chosen: list[str] = []
    skipped: dict[str, Skipped] = {}
    for line in _lines(path):
        if isinstance(line, Plan):
            plan = line
        elif isinstance(line, Chosen):
            chosen += line.requests
        elif isinstance(line, Skipped):
            skipped[line.request] = line
        else:
            ending = line
    if plan is None:
        raise UserError(f"{path} holds no plan: replay again")
    return Replayed(
        plan=plan,
        ending="killed" if not ending else "interrupted" if ending.interrupted else "finished",
        kept_up=not ending or ending.kept_up,
        chosen=frozenset(chosen),
        skipped=skipped,
    )
