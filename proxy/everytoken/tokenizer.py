"""Turns token ids into text, for `--tokenizer`: from a file, a model's name or an engine."""

import re
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from everytoken.api_key import read_api_key
from everytoken.errors import UserError
from everytoken.files import read_text

_FILE_NAME = "tokenizer.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_TIMEOUT_S = 30.0


class Tokenizer(Protocol):
    def decode(self, ids: Sequence[int]) -> str:
        """The text of these ids, special tokens included. It blocks, and may raise UserError."""


class _Local:
    def __init__(self, file: Path) -> None:
        import tokenizers

        text = read_text(file)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"--tokenizer {file} is not a {_FILE_NAME}: {error}") from None

    def decode(self, ids: Sequence[int]) -> str:
        # The library drops an id that it does not know, which would hide the wrong tokenizer.
        text, known = "", []
        for token in ids:
            if 0 <= token < 2**32 and self._tokenizer.id_to_token(token) is not None:
                known.append(token)
            else:
                text += self._tokenizer.decode(known, skip_special_tokens=False) + f"<id {token}>"
                known = []
        return text + str(self._tokenizer.decode(known, skip_special_tokens=False))


class _Remote:
    def __init__(self, url: str) -> None:
        import httpx

        key = read_api_key()
        try:
            given = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise UserError(f"--tokenizer is not a URL: {error}") from None
        root = given.path.rstrip("/").removesuffix("/v1")
        self._url = given.copy_with(path=f"{root}/detokenize")
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self._http = httpx.Client(headers=headers, timeout=_TIMEOUT_S)
        weakref.finalize(self, self._http.close)
        self.decode([0])

    def decode(self, ids: Sequence[int]) -> str:
        import httpx

        where = f"--tokenizer: {self._url.copy_with(userinfo=b'')}"
        try:
            response = self._http.post(self._url, json={"tokens": list(ids)})
        except httpx.HTTPError as error:
            raise UserError(f"{where} did not answer ({type(error).__name__})") from None
        if not response.is_success:
            raise UserError(f"{where} answered {response.status_code}")
        try:
            return str(response.json()["prompt"])
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{where} is not vLLM's /detokenize") from None


def _from_hub(name: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(name, _FILE_NAME)
        return Path(cached if isinstance(cached, str) else hf_hub_download(name, _FILE_NAME))
    except Exception as error:  # the hub's errors differ by version
        raise UserError(
            f"--tokenizer {name} is no file, and Hugging Face gave no {_FILE_NAME} for a model "
            f"of that name ({type(error).__name__})"
        ) from None


def open_tokenizer(source: str) -> Tokenizer:
    """From a `tokenizer.json` or its folder, a model's name on Hugging Face, or an engine's URL."""
    if source.lower().startswith(("http://", "https://")):
        return _Remote(source)
    path = Path(source)
    if path.is_dir():
        return _Local(path / _FILE_NAME)
    if path.exists() or source.endswith(".json") or not _HUB_NAME.fullmatch(source):
        return _Local(path)
    return _Local(_from_hub(source))
