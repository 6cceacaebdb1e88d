"""`everytoken doctor`: the kernels on this machine's card, or what a running engine gives."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import msgspec
import typer
from rich import box
from rich.console import Console
from rich.table import Table

from everytoken import __version__
from everytoken.api_key import read_api_key
from everytoken.drive.probe import Report, probe
from everytoken.errors import UserError, printable
from everytoken.launch.command import require_vllm, vllm_environment
from everytoken.relay.settings import parse_upstream
from everytoken.relay.steps import read_steps_key

_HEADER: dict[str, Any] = {"schema": 1, "everytoken": __version__}


def command(
    fresh: bool = typer.Option(
        False, "--fresh", help="Try the kernels now, even if a server has saved its choice."
    ),
    upstream: str | None = typer.Option(
        None, metavar="URL", help="Check this running engine instead. It needs no vLLM here."
    ),
    model: str | None = typer.Option(
        None,
        metavar="NAME",
        help="With --upstream: the model to ask. By default, the first listed.",
    ),
    as_json: bool = typer.Option(False, "--json", help="Print the report as JSON."),
) -> int:
    """Show the card, the versions, and each kernel's error, speed and state.

    It shows what servers chose on this machine. If none has, it tries the kernels at Qwen3.5-27B's
    shapes, which takes minutes and 8 GB of an idle card. Exits with 1 if a kernel is wrong here.

    With --upstream it sends an engine a few small requests, and shows whether it gives token ids,
    cached tokens, queue time and its steps. Keys come from OPENAI_API_KEY and
    EVERYTOKEN_STEPS_KEY. No answer exits with 1.
    """
    if upstream is not None:
        if fresh:
            raise UserError("--fresh tries the kernels on this machine, so it takes no --upstream")
        found = probe(
            parse_upstream(upstream),
            model=model,
            api_key=read_api_key(),
            steps_key=read_steps_key(os.environ),
        )
        if as_json:
            print(json.dumps({**_HEADER, "upstream": msgspec.to_builtins(found)}))
        else:
            _show_upstream(found)
        return 0 if found.answers else 1
    if model is not None:
        raise UserError("--model needs --upstream")
    report = {**_HEADER, **_ask_engine(fresh)}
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
            raise UserError(
                f"the engine could not report (status {done.returncode}):",
                details=done.stdout.strip().splitlines()[-8:],
            )
        return dict(json.loads(result.read_text()))


def _show_upstream(report: Report) -> None:
    lines = {
        "upstream": report.url,
        "answers": f"yes, on {report.route}" if report.answers else f"NO: {report.trouble}",
    }
    if report.model:
        lines["engine"] = f"{report.engine or 'unknown'} {report.version or '(no /version)'}"
        lines["model"] = report.model
    features = {
        "token ids": report.token_ids,
        "cached tokens": report.cached_tokens,
        "queue time": report.queue_time,
        "steps": report.steps,
    }
    for name, feature in features.items():
        if feature:
            lines[name] = ": ".join(
                filter(None, ["yes" if feature.given else "no", feature.advice])
            )
    for name, text in lines.items():
        print(f"{name:<15}{printable(text)}")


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
        above = None
        for each in choice["results"]:
            reason, above = "as above" if each["off"] == above else each["off"], each["off"]
            error, ours, stock = each["error"], each["ours_us"], each["stock_us"]
            table.add_row(
                *(each["kernel"], each["trial"], "" if error is None else f"{error:.1e}"),
                *(f"{us:,.1f}" if us else "" for us in (ours, stock)),
                f"{stock / ours:.2f}x" if ours and stock else "",
                f"stock: {reason}" if each["off"] else "on",
            )
        console.print(table)
