"""Turns the YAML file of `vllm serve --config` into arguments, as vLLM does."""

import json
from pathlib import Path
from typing import Any

import yaml

from everytoken.errors import UserError
from everytoken.files import read_text
from everytoken.launch.vllm_options import Options

_MAX_BYTES = 256 << 10  # of the file, and of its content with every alias written out
_MAX_BRACKETS = 32


class _Loader(yaml.SafeLoader):
    """PyYAML looks at every open bracket for each token, so 4 KB of them would take seconds."""

    def fetch_flow_collection_start(self, token_class: Any) -> None:
        if self.flow_level >= _MAX_BRACKETS:
            raise RecursionError
        super().fetch_flow_collection_start(token_class)


def config_arguments(path: str, options: Options) -> tuple[list[str], list[str]]:
    """The arguments, and a note for each line that this version of vLLM leaves out."""
    if not path.endswith((".yaml", ".yml")):
        raise UserError(f"{path}: vLLM takes only a .yaml or .yml file for --config")
    config = _load(path)
    if not isinstance(config, dict):
        raise UserError(f"{path}: expected lines of `option: value`")
    arguments, notes = [], []
    for name, value in config.items():
        switch = str(name).replace("_", "-")
        if value is False and options.reads_false and name in options.switches:
            arguments.append(f"--no-{name}")
        elif value is False and switch in options.switches:
            notes.append(
                f"vLLM {options.version} ignores `{name}: false` in {path}: "
                f"to turn that off, give --no-{switch}"
            )
        if value is False or value == []:
            continue
        arguments.append(f"--{name}")
        if isinstance(value, list):
            arguments += map(str, value)
        elif isinstance(value, dict):
            arguments.append(json.dumps(value, default=str, skipkeys=True))
        elif value is not True:
            arguments.append(str(value))
    return arguments, notes


def _load(path: str) -> Any:
    text = read_text(Path(path), max_bytes=_MAX_BYTES)
    try:
        _refuse_if_vast(yaml.compose(text, _Loader), path)
        return yaml.safe_load(text)
    except RecursionError:
        raise UserError(f"{path} is nested too deeply") from None
    except (yaml.YAMLError, ValueError) as error:  # ValueError: a date such as 2026-02-30
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        cause = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise UserError(f"{where}: {cause}") from None


def _refuse_if_vast(root: yaml.Node | None, path: str) -> None:
    """Aliases of aliases can make gigabytes of a few lines, or a value that holds itself."""
    size, waiting = 0, [root] if root else []
    while waiting:
        node = waiting.pop()
        size += 1 + len(node.value)
        if size > _MAX_BYTES:
            raise UserError(f"{path}: its aliases make more than {_MAX_BYTES >> 10} KiB")
        if isinstance(node, yaml.MappingNode):
            waiting += [part for pair in node.value for part in pair]
        elif isinstance(node, yaml.SequenceNode):
            waiting += node.value
