import pytest

from tests.support.command import everytoken
from tests.support.runs import write


@pytest.fixture
def report(tmp_path):
    """The JSON report of some trace lines."""

    def run(rows, *flags):
        return everytoken("report", write(tmp_path / "run.jsonl", rows), "--json", *flags).json

    return run
