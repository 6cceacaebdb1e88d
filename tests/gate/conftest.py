import pytest

from tests.support.command import everytoken
from tests.support.runs import write


@pytest.fixture
def report(tmp_path):
    """The JSON report of some trace lines."""

    def run(rows, *flags):
        return everytoken("report", write(tmp_path / "run.jsonl", rows), "--json", *flags).json

    return run


@pytest.fixture
def compare(tmp_path):
    """The JSON verdict on two lists of trace lines or two paths, under a gate's text."""

    def run(baseline, candidate, *flags, gate=None):
        paths = [
            write(tmp_path / f"{name}.jsonl", side) if isinstance(side, list) else side
            for name, side in (("baseline", baseline), ("candidate", candidate))
        ]
        if gate is not None:
            (tmp_path / "own.toml").write_text(gate)
            flags += ("--gate", tmp_path / "own.toml")
        ran = everytoken("compare", *paths, "--json", *flags)
        assert ran.code == {"pass": 0, "fail": 1, "unknown": 2}[ran.json["verdict"]]
        return ran.json

    return run


@pytest.fixture
def contest(compare):
    return lambda *arguments: compare(*arguments, "--gate", "contest")
