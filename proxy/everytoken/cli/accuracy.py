"""`everytoken accuracy`"""

from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from everytoken.api_key import read_api_key
from everytoken.cli.selecting import AsJson
from everytoken.drive.accuracy.endpoint import Endpoint
from everytoken.drive.accuracy.measure import measure, save_result
from everytoken.drive.accuracy.plan import DEFAULT_GENERATED, DEFAULT_LENGTH, make_plan, score_saved
from everytoken.drive.accuracy.progress import ProgressDisplay
from everytoken.drive.accuracy.tasks import TASKS
from everytoken.errors import UserError
from everytoken.render.terminal import print_accuracy, print_json

_FIXED_FIELDS = {"model", "messages", "temperature", "stream"}


def _extra_body(text: str) -> dict[str, Any]:
    try:
        fields = msgspec.json.decode(text, type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise UserError(f"--extra-body must be a JSON object: {error}") from None
    if fixed := sorted(_FIXED_FIELDS & fields.keys()):
        raise UserError(f"--extra-body cannot set {', '.join(fixed)}")
    return fields


def command(
    source: Annotated[
        str,
        typer.Argument(
            metavar="URL|PREDICTIONS",
            help="An OpenAI-compatible endpoint, or a file or a folder of saved predictions.",
        ),
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where the answers and accuracy.json go. Resumes there."),
    ] = None,
    data: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="A LongBench or RULER file, or a folder. Repeatable."),
    ] = None,
    task: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help=f"Run only this: {', '.join(TASKS)}. Repeatable."),
    ] = None,
    perplexity: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Measure perplexity on this text.")
    ] = None,
    length: Annotated[
        int,
        typer.Option(
            max=1 << 22, metavar="TOKENS", help="Of generated prompts and perplexity's windows."
        ),
    ] = DEFAULT_LENGTH,
    samples: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help=f"Per task. Default: every row, or {DEFAULT_GENERATED} made."
        ),
    ] = None,
    seed: Annotated[int, typer.Option(help="Of generated prompts.")] = 0,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: the one that the endpoint serves.")
    ] = None,
    extra_body: Annotated[
        str, typer.Option(metavar="JSON", help="More fields for each chat request.")
    ] = "{}",
    concurrency: Annotated[int, typer.Option(min=1, max=1024, help="Requests at once.")] = 1,
    timeout: Annotated[
        float, typer.Option(min=0.001, metavar="SECONDS", help="For one request, to its end.")
    ] = Endpoint.timeout_s,
    as_json: AsJson = False,
) -> None:
    """Score an endpoint at temperature 0, or saved predictions, on the accuracy tasks.

    An endpoint's key is read from OPENAI_API_KEY.
    """
    if source.lower().startswith(("http://", "https://")):
        if out is None:
            raise UserError("give --out DIR, a folder for this engine's answers")
        endpoint = Endpoint(
            url=source,
            model=model,
            api_key=read_api_key(),
            extra_body=_extra_body(extra_body),
            concurrency=concurrency,
            timeout_s=timeout,
        )
        plan = make_plan(
            data=data or (),
            tasks=task or (),
            perplexity=perplexity,
            length=length,
            samples=samples,
            seed=seed,
        )
        with ProgressDisplay(out) as display:
            result = measure(endpoint, plan, out, display)
        advice = "; the same command tries them again"
    else:
        if not Path(source).exists():
            raise UserError(f"{source}: no such file or folder; a URL begins with http://")
        if data or perplexity:
            raise UserError("--data and --perplexity need a URL, not saved predictions")
        result, advice = score_saved(Path(source), task or (), samples), ""
        if out:
            save_result(result, out)
    (print_json if as_json else print_accuracy)(result)
    if not result.complete:
        raise UserError(f"some requests failed, and are not scored{advice}")
