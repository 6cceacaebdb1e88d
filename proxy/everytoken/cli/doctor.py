"""`everytoken doctor`: the card, the versions, and each kernel's error, speed and state."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from everytoken import __version__
from everytoken.errors import UserError
from everytoken.launch.command import require_vllm, vllm_environment

app = typer.Typer(add_completion=False)


@app.command()
def doctor(
    fresh: bool = typer.Option(
        False, "--fresh", help="Try the kernels now, even if a server has saved its choice."
    ),
    as_json: bool = typer.Option(False, "--json", help="Print the report as JSON."),
) -> int:
    """Show the card, the versions, and each kernel's error, speed and state.

    It shows what servers chose on this machine. If none has, it tries the kernels at Qwen3.5-27B's
    shapes, which takes minutes and 8 GB of an idle card. Exits with 1 if a kernel is wrong here.
    """
    report = {"schema": 1, "everytoken": __version__, **_ask_engine(fresh)}
    if as_json:
        print(json.dumps(report))
    else:
        _show(report)
    return int(any(each["wrong"] for choice in report["choices"] for each in choice["results"]))


def _ask_engine(fresh: bool) -> dict[str, Any]:
    require_vllm()
    print("everytoken: asking the engine, which is slow to import", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "report.json")
        command = [sys.executable, "-m", "everytoken_engine.doctor", str(result)]
        done = subprocess.run(
            [*command, "fresh" if fresh else "saved"],
            cwd=folder,
            env=vllm_environment({**os.environ, "VLLM_NO_USAGE_STATS": "1"}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if done.returncode or not result.exists():
            last = "\n".join(done.stdout.strip().splitlines()[-8:])
            raise UserError(f"the engine could not report (status {done.returncode}):\n{last}")
        return dict(json.loads(result.read_text()))


def _show(report: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 160)
    facts = {"everytoken": report["everytoken"], **report["machine"], "choices": report["folder"]}
    for name, value in facts.items():
        console.print(f"{name:<12}{value}", soft_wrap=True)
    if not report["choices"]:
        console.print("\nPyTorch sees no card, so no kernel runs. The CPU engine needs none.")
    for choice in report["choices"]:
        console.print(f"\n{choice['model']} ({choice['request']})")
        table = Table(box=box.SIMPLE_HEAD, show_edge=False)
        for title in ("Kernel", "Trial", "Error", "Ours, us", "Stock, us", "Gain", "State"):
            table.add_column(title, overflow="fold")
        for each in choice["results"]:
            error, ours, stock = each["error"], each["ours_us"], each["stock_us"]
            table.add_row(
                *(each["kernel"], each["trial"], "" if error is None else f"{error:.1e}"),
                *(f"{us:,.1f}" if us else "" for us in (ours, stock)),
                f"{stock / ours:.2f}x" if ours and stock else "",
                f"stock: {each['off']}" if each["off"] else "on",
            )
        console.print(table)
