"""What an engine really runs with, which may not be what it was asked for."""

import re
from collections.abc import Sequence

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from everytoken.drive.accuracy.tasks import digest
from everytoken.drive.sweep.variants import KERNELS
from everytoken.launch.command import Launch

_CACHE_METRIC = "vllm:cache_config_info"
# A worker's choice reaches the log alone, and --disable-log-stats takes the metric away.
_BLOCK_SIZE = re.compile(r"Setting (?:attention|kv cache) block size to (\d+)")
_KERNELS = re.compile(r"everytoken: kernels in use: (.*?)(?:, because .*)?$", re.MULTILINE)


class Configuration(msgspec.Struct, kw_only=True):
    block_size: int | None  # null, here and below, if the engine did not say
    kv_cache_dtype: str | None
    kernels: str | None
    identity: str  # the same for engines that differ in nothing


def is_telling(line: str) -> bool:
    return bool(_BLOCK_SIZE.search(line) or _KERNELS.search(line))


def read_configuration(
    launch: Launch, variables: Sequence[str], metrics: str, log: Sequence[str]
) -> Configuration:
    """`variables` are those that can differ between variants. `log` needs only telling lines."""
    lines = "".join(f"{line}\n" for line in metrics.splitlines() if line.startswith(_CACHE_METRIC))
    families = text_string_to_metric_families(lines)
    labels = next((sample.labels for family in families for sample in family.samples), {})
    sizes = [labels.get("block_size", ""), *_BLOCK_SIZE.findall("\n".join(log))]
    block_size = int(sizes[-1]) if sizes[-1].isdecimal() else None
    kernels = next(reversed(_KERNELS.findall("\n".join(log))), None)
    kv_cache_dtype = labels.get("cache_dtype")

    real = {"block-size": block_size, "kv-cache-dtype": kv_cache_dtype}
    settings = {**launch.settings, **{name: value for name, value in real.items() if value}}
    env = {name: launch.env[name] for name in variables if name in launch.env}
    asked = launch.env[KERNELS]
    env[KERNELS] = kernels or ("none" if asked in ("", "off") else asked)
    return Configuration(
        block_size=block_size,
        kv_cache_dtype=kv_cache_dtype,
        kernels=kernels,
        identity=digest([settings, launch.unknown, env]),
    )
