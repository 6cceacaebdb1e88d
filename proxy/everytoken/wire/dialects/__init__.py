"""How each engine spells chat and completions, told apart by the keys of its events."""

from everytoken.wire.dialects.fastdeploy import FastDeploy
from everytoken.wire.dialects.generic import Dialect
from everytoken.wire.dialects.vllm import Vllm
from everytoken.wire.reading import Json

GENERIC = Dialect()
_WITH_IDS = (FastDeploy(), Vllm())  # FastDeploy first: it has some of vLLM's keys too


def recognise(event: Json, choices: list[Json]) -> Dialect:
    for dialect in _WITH_IDS:
        if dialect.wrote(event, choices):
            return dialect
    return GENERIC
