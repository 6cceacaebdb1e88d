"""Triton keys its cache by a kernel's source, and by the constants that it names directly.

It misses one written as `module.NAME`, so an upgrade that changed that would run the old kernel.
"""

import ast
from pathlib import Path

KERNELS = Path(__file__).parents[2] / "kernels" / "everytoken_kernels"


def unkeyed_constants(source):
    tree = ast.parse(source)
    ours = {
        name.asname or name.name
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module.startswith(KERNELS.name)
        for name in node.names
    }
    return [
        ast.unparse(node)
        for function in ast.walk(tree)
        if any("jit" in ast.unparse(each) for each in getattr(function, "decorator_list", ()))
        for node in ast.walk(function)
        if isinstance(node, ast.Attribute)
        and ast.unparse(node.value) in ours
        and node.attr.isupper()
    ]


def test_kernels_import_their_constants_by_name():
    found = {path: unkeyed_constants(path.read_text("utf-8")) for path in KERNELS.rglob("*.py")}
    assert found and {path: names for path, names in found.items() if names} == {}


def test_a_constant_behind_its_module_is_found():
    source = "from everytoken_kernels import parts\n@triton.jit\ndef f(S): parts.g(parts.N, S.K)"
    assert unkeyed_constants(source) == ["parts.N"]
