import pytest

from tests.launch.fake_vllm import FakeVllm


@pytest.fixture
def fake_vllm(tmp_path, monkeypatch):
    fake = FakeVllm(tmp_path / "fake")
    monkeypatch.delenv("EVERYTOKEN_KERNELS", raising=False)
    for name, value in {**fake.env, "EVERYTOKEN_CPU": "1"}.items():
        monkeypatch.setenv(name, value)
    return fake
