"""Which requests of a run a command looks at: `--since`, `--until` and `--tenant`."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta

from dateutil.parser import isoparse, isoparser

from everytoken.errors import UserError

_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_AGE_PART = r"(\d+(?:\.\d+)?)([smhdw])"
_AGE = re.compile(f"(?:{_AGE_PART})+")
_TIME_OF_DAY = re.compile(r"\d{1,2}:\d\d.*")
_DATE = re.compile(r"\d{4}-?\d\d-?\d\d.*")
_FORMS = "give a date and time (2026-03-01T14:00), a time of day (14:00) or an age (90s, 2h, 1d)"
NAMELESS = "(none)"
_LIKE_NAMELESS = re.compile(r"\\*\(none\)")

Moment = str | float | date  # as an option spells it, or Unix time


def spelt(tenant: str | None) -> str:
    """As `--tenant` takes it. One that calls itself (none) has a backslash first, as in metrics."""
    if tenant is None:
        return NAMELESS
    return f"\\{tenant}" if _LIKE_NAMELESS.fullmatch(tenant) else tenant


@dataclass(frozen=True)
class Selection:
    """Requests that arrived from `since_s` and before `until_s`, of one of `tenants` if any."""

    since_s: float = -math.inf
    until_s: float = math.inf
    tenants: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        """False if it holds every request."""
        return bool(self.tenants) or self.since_s > -math.inf or self.until_s < math.inf

    def holds(self, started_at: float, tenant: str | None) -> bool:
        return self.since_s <= started_at < self.until_s and self.has_tenant(tenant)

    def has_tenant(self, tenant: str | None) -> bool:
        return not self.tenants or spelt(tenant) in self.tenants

    def describe(self) -> str | None:
        """How the options were read, such as `requests from 2026-03-01 14:00:00+01:00`."""
        if not self:
            return None
        words = ["requests"]
        if self.tenants:
            noun = "tenant" if len(self.tenants) == 1 else "tenants"
            words.append(f"of {noun} {', '.join(map(repr, sorted(self.tenants)))}")
        if self.since_s > -math.inf:
            words.append(f"from {local_time(self.since_s)}")
        if self.until_s < math.inf:
            words.append(f"until {local_time(self.until_s)}")
        return " ".join(words)


EVERYTHING = Selection()


def local_time(unix_s: float) -> str:
    """The local date and time, with the zone's offset."""
    try:
        return datetime.fromtimestamp(unix_s).astimezone().isoformat(" ", "seconds")
    except (OverflowError, OSError, ValueError):
        return f"Unix time {unix_s:g}"


def _read(moment: Moment, *, now_s: float) -> float | time:
    if isinstance(moment, date):
        start = moment if isinstance(moment, datetime) else datetime.combine(moment, time())
        return start.timestamp()
    if not isinstance(moment, str):
        return float(moment)
    text = moment.strip()
    if _AGE.fullmatch(text):
        return now_s - sum(float(n) * _UNITS_S[unit] for n, unit in re.findall(_AGE_PART, text))
    if _TIME_OF_DAY.fullmatch(text):
        return isoparser().parse_isotime(text if text[2] == ":" else f"0{text}")
    if _DATE.fullmatch(text):
        return isoparse(text).timestamp()
    raise ValueError(text)


def _on_day_of(unix_s: float, clock: time, *, days: int = 0) -> float:
    day = datetime.fromtimestamp(unix_s, clock.tzinfo).date() + timedelta(days=days)
    return datetime.combine(day, clock).timestamp()


def _since(text: Moment, *, now_s: float) -> float:
    read = _read(text, now_s=now_s)
    if not isinstance(read, time):
        return read
    today_s = _on_day_of(now_s, read)
    return today_s if today_s <= now_s else _on_day_of(now_s, read, days=-1)


def _until(text: Moment, *, now_s: float, after_s: float | None) -> float:
    read = _read(text, now_s=now_s)
    if not isinstance(read, time):
        return read
    if after_s is None:
        return _on_day_of(now_s, read)
    same_day_s = _on_day_of(after_s, read)
    return same_day_s if same_day_s > after_s else _on_day_of(after_s, read, days=1)


def select(
    *,
    since: Moment | None = None,
    until: Moment | None = None,
    tenants: Iterable[str] | None = None,
    now_s: float | None = None,
) -> Selection:
    """Read the options. A time is local unless it names a zone.

    As `since`, a time of day is the last time that the clock showed it. As `until`, it is the
    first time after `since`, or today's if `since` is an age or is not given.
    """
    now_s = datetime.now().timestamp() if now_s is None else now_s
    since_s, until_s = -math.inf, math.inf
    option, text = "--since", since
    try:
        if since is not None:
            since_s = _since(since, now_s=now_s)
        option, text = "--until", until
        if until is not None:
            fixed = since is not None and not _AGE.fullmatch(str(since).strip())
            until_s = _until(until, now_s=now_s, after_s=since_s if fixed else None)
    except (ValueError, OverflowError, OSError):
        raise UserError(f"{option} {text!r} is not a time: {_FORMS}") from None
    if not since_s < until_s:
        raise UserError(
            f"--since ({local_time(since_s)}) must be earlier than --until ({local_time(until_s)})"
        )
    return Selection(since_s=since_s, until_s=until_s, tenants=frozenset(tenants or ()))
