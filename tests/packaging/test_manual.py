"""What the manual links to and names is there."""

import re
from pathlib import Path

import pytest
import typer

from everytoken.cli.main import app_of

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    folders = "proxy|engine_ext|kernels|tests|benchmarks|deploy|docker|dashboards|docs"
    for path in re.findall(rf"`((?:{folders})/[a-z0-9_./-]+)`", prose(page)):
        broken += [] if (ROOT / path).exists() else [path]
    assert broken == []


def test_the_settings_page_has_each_option_of_serve():
    named = set(re.findall(r"`(--[a-z-]+)", prose(ROOT / "docs/settings.md")))
    parameters = typer.main.get_command(app_of("serve")).params
    options = [{*p.opts, *p.secondary_opts} for p in parameters if p.opts[0].startswith("--")]
    assert len(options) > 30
    assert [each for each in options if not each & named] == []
