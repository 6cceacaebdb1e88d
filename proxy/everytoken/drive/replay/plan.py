"""Writes a replay's plan as `store.replayed` reads it, with what the replay will not reproduce."""

import math
from dataclasses import replace
from itertools import islice
from pathlib import Path

import msgspec

from everytoken.drive.replay.headers import TENANT
from everytoken.drive.replay.options import Options, Skip
from everytoken.drive.replay.recording import Recording
from everytoken.files import append_file
from everytoken.store.captures.format import Entry
from everytoken.store.replayed import PLAN_FILE, Chosen, Line, Plan, Skipped, mark_of

_ALIKE = 1.25  # loads within this factor count as the same
_MARKS_PER_LINE = 4096
TENANTS_UNSENT = (
    "the recording does not say how to name its tenants, so they were not sent: "
    f"give --header 'NAME:{TENANT}', with the header that the candidate reads"
)


def load_factor(recording: Recording, *, engines: int) -> float:
    """What each engine gets at speed 1, over what each had when recorded."""
    return recording.replicas * recording.share / engines


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def unlike_load(recording: Recording, options: Options, *, engines: int) -> str | None:
    """A --speed may make up for it. One that changes the load further is in the traces' labels."""
    factor = load_factor(recording, engines=engines)
    if any(1 / _ALIKE <= factor * speed <= _ALIKE for speed in (1, options.speed)):
        return None
    part = "the load" if recording.share == 1 else f"{recording.share:.0%} of the load"
    if factor > 1:
        advice = (
            f"give a URL for each, or --engines N if a router has N behind it, or --sample "
            f"{engines / recording.replicas:.2g}, or one replica's folder"
        )
    else:
        advice = "replay all of it, or replay the same part at both engines and compare those"
    return (
        f"{part} of {_count(recording.replicas, 'engine')} went to {_count(engines, 'engine')}, "
        f"so each had {factor:.2g} times its recorded load: {advice}"
    )


def describe_selection(options: Options) -> str | None:
    """It names no tenant, so that a purge has nothing to erase here."""
    tenants = options.chosen.tenants
    parts = (
        replace(options.chosen, tenants=frozenset()).describe(),
        tenants and _count(len(tenants), "chosen tenant"),
        options.sample and f"a sample of {options.sample * 100:g}% of the sessions",
    )
    return ", ".join(part for part in parts if part) or None


class PlanWriter:
    """Each line is in the file when its call returns, so a kill loses none."""

    def __init__(self, out: Path) -> None:
        self._path = out / PLAN_FILE

    def begin(
        self, recording: Recording, options: Options, *, engines: int, unlike: list[str]
    ) -> None:
        chosen = options.chosen
        self.write(
            Plan(
                made_at=recording.made_at,
                since_s=chosen.since_s if math.isfinite(chosen.since_s) else None,
                until_s=chosen.until_s if math.isfinite(chosen.until_s) else None,
                tenants=sorted(map(mark_of, chosen.tenants)),
                sample=options.sample,
                selection=describe_selection(options),
                recorded_replicas=recording.replicas,
                replicas=engines,
                unlike=unlike,
            )
        )
        marks = (mark_of(stored.entry.id) for stored in recording.index.by_arrival())
        while some := list(islice(marks, _MARKS_PER_LINE)):
            self.write(Chosen(some))

    def skipped(self, entry: Entry, skip: Skip) -> None:
        self.write(Skipped(mark_of(entry.id), skip.value, is_excused=skip is Skip.REFUSED))

    def write(self, line: Line) -> None:
        append_file(self._path, msgspec.json.encode(line) + b"\n")
