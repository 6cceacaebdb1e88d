"""The `everytoken` command. Each subcommand's module has a function `command`, for Typer."""

import argparse
import atexit
import contextlib
import gc
import importlib
import os
import sys
import traceback
from pathlib import Path
from typing import NoReturn

import typer

from everytoken import __version__
from everytoken.allocator import give_back
from everytoken.cli.streams import guard_streams
from everytoken.errors import UserError, printable

# Imported on use, so that the proxy's process holds none of the judge's libraries.
_COMMANDS = {
    "serve": "Run the proxy, alone or before a vLLM engine that it starts.",
    "explain": "Say why requests were slow, and whose requests held them up.",
    "inspect": "Open saved traces in the inspector.",
    "report": "Show a run's percentiles, throughput and outcomes by tier.",
    "replay": "Send recorded traffic to an engine, or find its capacity.",
    "compare": "Judge a candidate run against a baseline.",
    "export": "Write a run as Parquet, a Mooncake trace, or episodes for training.",
    "purge": "Erase all that is stored of a tenant, and check that nothing is left.",
    "check": "Name the locked or forbidden settings among vLLM flags.",
    "sweep": "Benchmark engine variants and rank them against the baseline.",
    "accuracy": "Score an endpoint, or saved predictions, on the accuracy tasks.",
    "doctor": "Show the card, the versions and each kernel's error, speed and state.",
}
_SETTINGS: dict[str, dict[str, object]] = {
    "serve": {"auto_envvar_prefix": "EVERYTOKEN"},
    "check": {"ignore_unknown_options": True},
}


def app_of(name: str) -> typer.Typer:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    module = importlib.import_module(f"everytoken.cli.{name}")
    app.command(name, context_settings=_SETTINGS.get(name))(module.command)
    return app


def _choose(arguments: list[str]) -> str:
    listing = "\n".join(f"  {name:<10}{summary}" for name, summary in _COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="everytoken",
        description="Measure a vLLM service to the token, speed it up, and judge changes to it.",
        epilog=f"commands:\n{listing}\n\n`everytoken COMMAND --help` shows a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"everytoken {__version__}")
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help="see below")
    return str(parser.parse_args(arguments[:1] or ["--help"]).command)


def _fail(error: Exception) -> NoReturn:
    with contextlib.suppress(UserError, OSError):
        if sys.stdout:
            sys.stdout.flush()
    details = error.details if isinstance(error, UserError) else ()
    with contextlib.suppress(OSError):
        for line in (f"everytoken: {_cause(error)}", *details):
            print(printable(line), file=sys.stderr, flush=True)
    sys.exit(2)


def _cause(error: Exception) -> str:
    if isinstance(error, UserError):
        return str(error)
    # Usage errors are Click's class or Typer's own copy of it, by Typer's version.
    if hasattr(error, "format_message"):
        return str(error.format_message())
    if isinstance(error, MemoryError):
        return "out of memory"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    place = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"a fault of everytoken's own, at {Path(place.filename).name}:{place.lineno}: "
        f"{type(error).__name__}: {str(error)[:300]}"
    )


def _run(name: str) -> int:
    if name != "serve":  # which must never wait for its output, and has its own way
        guard_streams()
    if name in ("report", "explain", "compare", "export"):
        gc.set_threshold(200_000)  # rows make no cycles, and looking for some is slow
        give_back(blocks_from_bytes=4 << 20, spare_from_bytes=64 << 20)
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's others would only spin
    code = app_of(name)(sys.argv[2:], prog_name=f"everytoken {name}", standalone_mode=False)
    if name != "serve":
        sys.stdout.flush()
    return code if isinstance(code, int) else 0


def main() -> None:
    """Exit with 0 when done or passed, 1 when judged and failed, and 2 for any other trouble."""
    name = _choose(sys.argv[1:])
    try:
        code = _run(name)
    except Exception as error:
        _fail(error)
    atexit.register(gc.freeze)  # or the interpreter would look through all that was imported
    sys.exit(code)
