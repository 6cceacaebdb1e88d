"""Fixtures that every area shares, and the rules by which tests are chosen and spread."""

import importlib.util
import os
import signal
import sys
import tempfile
import uuid
from pathlib import Path

import pytest

from tests.support.real_engine import ALIAS, MODEL, parser_flags, running_engine

_SHARED_ENGINES = {"real_engine", "real_engine_with_parsers"}
_SITE = Path(__file__).parent / "support/site"
_ALARM = "UNMARKED_TEST_ALARM"

if not importlib.util.find_spec("torch"):
    collect_ignore = ["kernels", "plugin", "cpu_engine"]
    sys.path.append(str(Path(__file__).parent / "support/no_engine"))


@pytest.fixture(scope="session")
def real_engine(tmp_path_factory):
    """Real vLLM on the CPU with SmolLM2 and scripted tokens: `.url`, `.model`, `.log()`."""
    tells_steps = {"EVERYTOKEN_STEPS_KEY": "tests"}
    with running_engine(tmp_path_factory.mktemp("engine"), env=tells_steps) as engine:
        yield engine


@pytest.fixture(scope="session")
def real_engine_with_parsers(tmp_path_factory):
    """The same with Qwen's reasoning and tool parsers. Ids 13 to 16 are their four tags."""
    folder = tmp_path_factory.mktemp("engine-with-parsers")
    with running_engine(folder, *parser_flags(folder), names=(ALIAS, MODEL)) as engine:
        yield engine


@pytest.fixture(scope="session", autouse=True)
def own_state(tmp_path_factory):
    """So that no proxy of a test makes or reads the developer's own secret."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


def pytest_configure():
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, [*paths, str(_SITE)])))
    # Under nohup or in the background these are ignored, and so they would be in every process
    # that a test starts and then signals. A handler that does nothing is not inherited.
    for number in (signal.SIGHUP, signal.SIGINT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_ignore_collect(collection_path, config):
    """The run on the latest vLLM imports only the files that have tests for it."""
    if config.option.markexpr != "both_vllms":
        return None
    files = collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
    return None if any(b"both_vllms" in file.read_bytes() for file in files) else True


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    sharing = [item for item in items if _SHARED_ENGINES & set(item.fixturenames)]
    for item in sharing:
        item.add_marker(pytest.mark.engine)
    if not hasattr(config, "workerinput"):
        return
    # A file stays on one worker, for its fixtures' sake, and so do all that share the engines.
    shared = {item.path for item in sharing}
    groups = {item: "shared-engines" if item.path in shared else item.path.stem for item in items}
    groups |= {item: f"spread-{at}" for at, item in enumerate(items) if "spread" in _marks(item)}
    for item, group in groups.items():
        item.add_marker(pytest.mark.xdist_group(group))
    # The long groups go first, so that the workers end together.
    long = {group for item, group in groups.items() if {"engine", "slow"} & _marks(item)}
    items.sort(key=lambda item: groups[item] not in long)


def _marks(item):
    return {mark.name for mark in item.iter_markers()}


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Arm `engine_alarm` for whatever this test and its fixtures start, unless it has the mark."""
    os.environ.pop(_ALARM, None)
    if "engine" not in _marks(item):
        os.environ[_ALARM] = str(Path(tempfile.gettempdir(), f"everytoken-alarm-{uuid.uuid4()}"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown():
    result = yield
    if (alarm := os.environ.pop(_ALARM, None)) and os.path.exists(alarm):
        os.remove(alarm)
        pytest.fail("this test started vLLM, so it needs @pytest.mark.engine", pytrace=False)
    return result
