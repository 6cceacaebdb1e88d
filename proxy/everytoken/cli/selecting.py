"""The options that the commands which read runs share."""

from pathlib import Path
from typing import Annotated

import typer

Since = Annotated[
    str | None,
    typer.Option(
        metavar="TIME",
        help="Only requests that arrived from then on: 2026-03-01T14:00, 14:00, or an age such "
        "as 2h. Local time, unless it names a zone.",
    ),
]
Until = Annotated[
    str | None, typer.Option(metavar="TIME", help="Only requests that arrived before then.")
]
Tenants = Annotated[
    list[str] | None,
    typer.Option("--tenant", metavar="NAME", help="Only this tenant's requests. Repeat for more."),
]
Skip = Annotated[
    int, typer.Option(min=0, metavar="N", help="Drop each tier's first N traced requests.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a page with plots.")]
TokenizerSource = Annotated[
    str | None,
    typer.Option(
        "--tokenizer",
        metavar="SOURCE",
        help="Show tokens as text: a tokenizer.json, a model's name or an engine's URL.",
    ),
]
