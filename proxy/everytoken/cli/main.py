"""The `everytoken` command. Each subcommand's module holds a Typer `app` with one command."""

import argparse
import importlib
import sys
from typing import NoReturn

from everytoken import __version__
from everytoken.errors import UserError

# Imported on use, so that the proxy's process holds none of the judge's libraries.
_COMMANDS = {
    "serve": "Run the proxy, alone or before a vLLM engine that it starts.",
    "report": "Show a run's percentiles, throughput and outcomes by tier.",
    "compare": "Judge a candidate run against a baseline.",
    "check": "Name the locked or forbidden settings among vLLM flags.",
    "sweep": "Benchmark engine variants and rank them against the baseline.",
    "accuracy": "Score an endpoint, or saved predictions, on the accuracy tasks.",
    "doctor": "Show the card, the versions and each kernel's error, speed and state.",
}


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


def _fail(message: str) -> NoReturn:
    print(f"everytoken: {message}", file=sys.stderr)
    sys.exit(2)


def main() -> None:
    """Exit with 0 when done or passed, 1 when judged and failed, 2 when it could not run."""
    name = _choose(sys.argv[1:])
    app = importlib.import_module(f"everytoken.cli.{name}").app
    try:
        code = app(sys.argv[2:], prog_name=f"everytoken {name}", standalone_mode=False)
    except UserError as error:
        _fail(str(error))
    except Exception as error:
        # Usage errors are Click's class or Typer's own copy of it, by Typer's version.
        if not hasattr(error, "format_message"):
            raise
        _fail(error.format_message())
    sys.exit(code if isinstance(code, int) else 0)
