"""Fixtures that every area shares."""

import pytest

from tests.support.real_engine import ALIAS, MODEL, parser_flags, running_engine


@pytest.fixture(scope="session")
def real_engine(tmp_path_factory):
    """Real vLLM on the CPU with SmolLM2 and scripted tokens: `.url`, `.model`, `.log()`."""
    with running_engine(tmp_path_factory.mktemp("engine")) as engine:
        yield engine


@pytest.fixture(scope="session")
def real_engine_with_parsers(tmp_path_factory):
    """The same with Qwen's reasoning and tool parsers. Ids 13 to 16 are their four tags."""
    folder = tmp_path_factory.mktemp("engine-with-parsers")
    with running_engine(folder, *parser_flags(folder), names=(ALIAS, MODEL)) as engine:
        yield engine


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"real_engine", "real_engine_with_parsers"} & set(item.fixturenames):
            item.add_marker(pytest.mark.engine)
