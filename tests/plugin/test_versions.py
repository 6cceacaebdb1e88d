"""Which versions of vLLM the plugin enters, and with which part."""

import pytest

import everytoken_engine
from everytoken_engine import compat, log


@pytest.fixture
def start(monkeypatch):
    """Registers under a version, and returns the warnings, or None if all was entered."""

    def start(version, install=None, mend=lambda: None, **env):
        hooked, lines = [], []
        monkeypatch.setattr(everytoken_engine, "_hook", install or hooked.append)
        monkeypatch.setattr(everytoken_engine, "_mend_states", mend)
        monkeypatch.setattr(log.logger, "warning", lambda text, *args: lines.append(text % args))
        monkeypatch.setattr(compat, "version", lambda: version)
        for name, value in {"EVERYTOKEN_KERNELS": "auto", **env}.items():
            monkeypatch.setenv(name, value)
        everytoken_engine.register()
        assert len(hooked) + sum("kernels in use: none" in line for line in lines) == 1
        return "\n".join(lines) or None

    return start


# As Hygon's builds report themselves.
HYGON = ["0.21.0+das.dtk2604.torch2100.2606111143.g8c979d", "0.21.0+das.8c979d2.dtk2604"]


@pytest.mark.parametrize("version", ["0.18.1+das.opt1", "0.18.1rc2", *HYGON, "0.35", "0.36.0"])
def test_a_tested_version_is_entered_whatever_its_suffix(start, version):
    assert start(version) is None


@pytest.mark.parametrize("version", ["0.19.0", "0.18.0", "0.35.1", "0.28.1+dtk2604", "dev"])
def test_another_stays_stock_until_the_operator_names_it(start, version):
    assert f"set EVERYTOKEN_TRY_VLLM={version}" in start(version)
    assert start(version, EVERYTOKEN_TRY_VLLM="0.99.0, 1") is not None
    assert start(version, EVERYTOKEN_TRY_VLLM=f"0.99.0, {version.partition('+')[0]}") is None


def test_an_int8_cache_is_refused_there(start):
    with pytest.raises(ValueError, match=r"int8 cannot be served.*this is 0\.19\.0"):
        start("0.19.0", EVERYTOKEN_KV_CACHE="int8")


def test_a_version_that_has_moved_a_seam_stays_stock(start):
    def install(request):
        raise ImportError("no module named vllm.v1.worker.gpu_worker")

    line = start("0.99.0", install=install, EVERYTOKEN_TRY_VLLM="0.99.0")
    assert "kernels in use: none, because this vLLM lacks" in line and "gpu_worker" in line


def test_the_log_says_where_stocks_faults_stay(start):
    def mend():
        raise AttributeError("Worker has no load_model")

    assert "hybrid models stay, because this vLLM lacks" in start("0.18.1", mend=mend)
    assert "hybrid models stay, because the plugin is tested on" in start("0.19.0")


@pytest.mark.parametrize(
    ("version", "module"),
    [("0.18.1", "v0_18"), (HYGON[0], "v0_21"), ("0.34.2", "v0_35"), ("1.0.0", "v0_35")],
)
def test_the_nearest_part_serves(monkeypatch, version, module):
    monkeypatch.setattr(compat, "version", lambda: version)
    assert compat.part.__wrapped__().__module__.endswith(module)
