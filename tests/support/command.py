"""The command line, run in this process."""

import contextlib
import functools
import io
import json
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import typer.main

from everytoken.cli.main import main

typer.main.get_command = functools.cache(typer.main.get_command)  # or each call builds its parser

PUBLISHED = Path(__file__).parents[3] / "shared" / "data"
needs_published = pytest.mark.skipif(
    not PUBLISHED.is_dir(), reason="the published DCU results are not part of the project"
)


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)

    def refused(self, *words):
        """Assert that it could not run, and that the message has these words."""
        assert self.code == 2, self.out
        for word in words:
            assert str(word) in self.err


def everytoken(*arguments):
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), io.StringIO()
    with (
        mock.patch("sys.argv", ["everytoken", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as stop,
    ):
        main()
    return Ran(stop.value.code, out.buffer.getvalue().decode(), err.getvalue())
