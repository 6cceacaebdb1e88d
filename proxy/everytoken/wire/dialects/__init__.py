"""How each engine spells chat and completions, told apart by the keys of its events."""

from everytoken.wire.dialects.fastdeploy import FastDeploy
from everytoken.wire.dialects.generic import Dialect, Ollama
from everytoken.wire.dialects.sglang import Sglang
from everytoken.wire.dialects.vllm import Vllm
from everytoken.wire.reading import Json

GENERIC = Dialect()
_KNOWN = (FastDeploy(), Sglang(), Vllm(), Ollama())  # the first two have some of vLLM's keys too


def recognise(event: Json, choices: list[Json]) -> Dialect:
    for dialect in _KNOWN:
        if dialect.wrote(event, choices):
            return dialect
    return GENERIC
