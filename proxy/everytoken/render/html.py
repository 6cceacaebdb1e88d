"""One HTML file for a report or a verdict: no script, and nothing loaded from elsewhere."""

import re
from collections.abc import Iterable
from pathlib import Path

import jinja2
from markupsafe import Markup, escape

from everytoken import __version__, units
from everytoken.errors import UserError
from everytoken.files import is_json_name, write_file
from everytoken.render import plots


def _with_code(text: str) -> Markup:
    """What a message has between backticks."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def render(template: str, **values: object) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("everytoken.render"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["code"] = _with_code
    environment.globals.update(frame=plots, units=units, version=__version__)
    return environment.get_template(template).render(**values).encode(errors="replace")


def write_page(path: Path, page: bytes, *, inputs: Iterable[Path] = ()) -> None:
    """`--html RUN` is an easy slip, and must not replace a measurement with its picture."""
    if is_json_name(path):
        raise UserError(f"--html {path}: that is the name of a JSON file; end it in .html")
    if path.is_file() and any(file.exists() and path.samefile(file) for file in inputs):
        raise UserError(f"--html {path}: that is one of the inputs; give the page another name")
    write_file(path, page)
