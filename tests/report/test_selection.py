"""How `--since`, `--until` and `--tenant` are read."""

import time
from datetime import datetime

import pytest

from everytoken.errors import UserError
from everytoken.selection import select


def at(text):
    return datetime.fromisoformat(text).timestamp()


NOW = at("2026-03-01T14:30:00+01:00")


@pytest.fixture(autouse=True)
def one_hour_east(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2h", "2026-03-01T12:30:00+01:00"),
        ("1h30m", "2026-03-01T13:00:00+01:00"),
        ("9:15", "2026-03-01T09:15:00+01:00"),
        ("09:15:20Z", "2026-03-01T09:15:20+00:00"),
        ("23:00", "2026-02-28T23:00:00+01:00"),
        ("2026-02-01", "2026-02-01T00:00:00+01:00"),
        ("2026-02-01 08:00", "2026-02-01T08:00:00+01:00"),
        ("2026-02-01T08:00:00-05:00", "2026-02-01T08:00:00-05:00"),
        ("20260201T080000.5Z", "2026-02-01T08:00:00.500+00:00"),
    ],
)
def test_a_time_is_local_unless_it_names_a_zone(text, expected):
    assert select(since=text, now_s=NOW).since_s == at(expected)


@pytest.mark.parametrize(
    ("since", "until", "expected"),
    [
        ("14:00", "15:00", "2026-03-01T15:00:00+01:00"),
        ("23:00", "01:00", "2026-03-01T01:00:00+01:00"),
        ("2026-02-01T08:00", "08:30", "2026-02-01T08:30:00+01:00"),
        ("3d", "08:30", "2026-03-01T08:30:00+01:00"),
    ],
)
def test_until_as_a_time_of_day_follows_since(since, until, expected):
    assert select(since=since, until=until, now_s=NOW).until_s == at(expected)


def test_it_holds_its_start_but_not_its_end_and_says_how_it_was_read():
    chosen = select(since="14:00", until="14:10", tenants=["acme"], now_s=NOW)
    assert chosen.holds(NOW - 1800, "acme")
    assert not chosen.holds(NOW - 1200, "acme")
    assert not chosen.holds(NOW - 1800, None)
    assert chosen.describe() == (
        "requests of tenant 'acme' from 2026-03-01 14:00:00+01:00 until 2026-03-01 14:10:00+01:00"
    )
    assert not select()


@pytest.mark.parametrize("text", ["", "yesterday", "2", "1400", "25:00", "2026-13-01", "-2h"])
def test_what_is_no_time_is_refused(text):
    with pytest.raises(UserError, match=r"--until .* is not a time"):
        select(until=text)


def test_an_empty_window_is_refused():
    with pytest.raises(UserError, match="must be earlier"):
        select(since="1h", until="2h")
