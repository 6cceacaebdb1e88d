import pytest

from tests.replay.engine import modelled_engine


@pytest.fixture
def engine():
    with modelled_engine() as running:
        yield running


@pytest.fixture(autouse=True)
def _prompt_start(monkeypatch):
    monkeypatch.setattr("everytoken.drive.replay.schedule._AHEAD_S", 0.05)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
