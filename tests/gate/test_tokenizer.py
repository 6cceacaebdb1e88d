import socket

import pytest

from everytoken.errors import UserError
from everytoken.tokenizer import open_tokenizer
from tests.support.fake_engine import FakeEngine
from tests.support.runs import write_tokenizer


def test_a_file_or_its_folder(tmp_path):
    for source in (write_tokenizer(tmp_path), tmp_path):
        assert open_tokenizer(str(source)).decode([1, 2, 10**6, 3]) == "w1 w2<id 1000000>w3"


def test_a_name_is_looked_for_in_the_hubs_cache(tmp_path, monkeypatch):
    model = tmp_path / "models--some--model"
    write_tokenizer(model / "snapshots" / "abc")
    (model / "refs").mkdir()
    (model / "refs" / "main").write_text("abc")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert open_tokenizer("some/model").decode([7]) == "w7"


def test_an_engine():
    async def detokenize(call):
        await call.reply({"prompt": "+".join(map(str, call.json["tokens"]))})

    with FakeEngine(detokenize) as engine:
        assert open_tokenizer(f"{engine.url}/v1").decode([1, 2]) == "1+2"


def test_what_is_no_tokenizer_is_named(tmp_path):
    (file := tmp_path / "config.json").write_text("{}")
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        for source, words in (
            (file, "is not a tokenizer.json"),
            (tmp_path, "cannot read"),
            (f"http://127.0.0.1:{silent.getsockname()[1]}", "did not answer"),
        ):
            with pytest.raises(UserError, match=words):
                open_tokenizer(str(source))
