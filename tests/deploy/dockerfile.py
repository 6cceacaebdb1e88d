"""Follows a Dockerfile's steps without Docker: a folder stands for the image's file system, and a
new virtual environment for its base image's Python."""

import json
import os
import re
import shlex
import shutil
import venv
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

from tests.deploy.programs import ROOT, output

# What pip needs to find its index on the machine that runs the tests.
_PIP_SETTING = re.compile(r"PIP_.*|HOME|.*_PROXY|SSL_CERT_.*|.*_CA_BUNDLE|XDG_.*", re.I)


@dataclass
class Image:
    root: Path
    env: dict
    settings: dict = field(default_factory=dict)  # USER, EXPOSE, ENTRYPOINT and CMD

    def inside(self, text):
        """`text` with the image's absolute paths moved under its folder."""
        return re.sub(r"(?<![\w/.:-])/(?=src|opt|wheels)", f"{self.root}/", text)

    @property
    def entrypoint(self):
        return [self.inside(part) for part in json.loads(self.settings["ENTRYPOINT"])]

    def run(self, command):
        pip = {name: value for name, value in os.environ.items() if _PIP_SETTING.fullmatch(name)}
        return output("/bin/sh", "-c", self.inside(command), env=pip | self.env, cwd=self.root)


def base_image(folder):
    """A Python with pip and nothing else. Returns the folder of its programs."""
    venv.create(folder, with_pip=True, symlinks=True)
    return folder / "bin"


def _context(folder):
    everything, *rules, caches = (ROOT / ".dockerignore").read_text().split()
    assert (everything, caches) == ("*", "**/__pycache__")
    for rule in rules:
        assert rule.startswith("!")
        _copy(ROOT / rule[1:], folder / rule[1:])
    return folder


def _copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        ignore = shutil.ignore_patterns("__pycache__") if source.is_relative_to(ROOT) else None
        shutil.copytree(source, target, symlinks=True, ignore=ignore)
    else:
        shutil.copy(source, target)


def _stages(dockerfile):
    stages = {}
    for line in (ROOT / dockerfile).read_text().splitlines():
        word, _, rest = line.partition(" ")
        if word == "FROM":
            steps = stages[rest.partition(" AS ")[2] or None] = []
        elif stages and word not in ("", "#"):
            steps.append((word, rest))
    return stages


def build(dockerfile, folder, python_bin, target=None):
    stages, context = _stages(dockerfile), _context(folder / "context")

    def follow(stage):
        # Every stage is built at one path, as in Docker, since scripts hold their Python's path.
        for _, rest in stages[stage]:
            if earlier := re.match(r"--from=(\w+)", rest):
                follow(earlier[1]).root.rename(folder / earlier[1])
        image = Image(folder / "root", {"PATH": f"{python_bin}:/usr/bin:/bin"})
        image.root.mkdir()
        for word, rest in stages[stage]:
            if word == "COPY":
                *sources, destination = rest.split()
                origin = folder / sources.pop(0)[7:] if rest.startswith("--from=") else context
                for source in sources:
                    name = Path(source).name if destination.endswith("/") else ""
                    _copy(origin / source.lstrip("/"), image.root / destination[1:] / name)
            elif word == "RUN":
                image.run(rest)
            elif word == "ENV":
                for name, value in (pair.split("=", 1) for pair in shlex.split(rest)):
                    image.env[name] = Template(image.inside(value)).substitute(image.env)
            else:
                assert word in ("USER", "EXPOSE", "ENTRYPOINT", "CMD"), f"cannot follow {word}"
                image.settings[word] = rest
        return image

    return follow(target)
