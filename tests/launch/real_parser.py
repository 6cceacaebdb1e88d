"""A program: reads command lines as JSON, and writes what vLLM's own parser makes of them."""

import argparse
import contextlib
import io
import json
import sys
from pathlib import Path

from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser


def parse(parser, line):
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            return {name: repr(v) for name, v in vars(parser.parse_args(["serve", *line])).items()}
    except SystemExit:
        return None


def shape(action):
    return "switch" if isinstance(action, argparse.BooleanOptionalAction) else str(action.nargs)


parser = FlexibleArgumentParser()
serve = ServeSubcommand().subparser_init(parser.add_subparsers())
# From 0.35, `x: false` in a config file is --no-x if the parser knows that option. The API
# server's own does. The outer one of `vllm serve` does not, by an oversight, so it is told.
parser.load_config_file = serve.load_config_file
options = [
    {"spellings": action.option_strings, "shape": shape(action), "group": group.title}
    for group in serve._action_groups
    for action in group._group_actions
    if action.option_strings
]
parsed = [parse(parser, line) for line in json.load(sys.stdin)]
Path(sys.argv[1]).write_text(json.dumps({"options": options, "parsed": parsed}))
