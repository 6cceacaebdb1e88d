"""What the user asked of the plugin, from the environment."""

from collections.abc import Mapping
from dataclasses import dataclass

ATTENTION = ("prefill_attention", "decode_attention")
REPLAYS = "replays"
REPLAYS_NEED = ("fusions", "decode_attention")
# The kernels that give up no precision.
EXACT = (*ATTENTION, "linear", "gdn_prefill", "experts", "draft_head", "fusions", REPLAYS)
EIGHT_BIT = "low_precision_prefill"


@dataclass(frozen=True)
class Request:
    kernels: tuple[str, ...] = ()
    timed: bool = False  # whether a kernel must also beat the stock operation
    int8_cache: bool = False
    prefill: str | None = None  # the 8-bit format of large products

    def __bool__(self) -> bool:
        return bool(self.kernels)

    def __str__(self) -> str:
        parts = ["timed" if self.timed else "not timed"]
        parts += ["INT8 cache"] if self.int8_cache else []
        parts += [f"{self.prefill} prefill"] if self.prefill else []
        return ", ".join(parts)

    @property
    def gives_up_precision(self) -> bool:
        return self.int8_cache or self.prefill is not None

    def refuse_lost_precision(self, reason: str) -> None:
        """Stock has neither setting, so it cannot stand in for them."""
        self.refuse_int8_cache(reason)
        if self.prefill:
            raise ValueError(f"EVERYTOKEN_PREFILL={self.prefill} cannot be served: {reason}")

    def refuse_int8_cache(self, reason: str) -> None:
        """Kernels can fall back to stock. A user who counts on this cache's room must be told."""
        if self.int8_cache:
            raise ValueError(f"EVERYTOKEN_KV_CACHE=int8 cannot be served: {reason}")


def read_request(env: Mapping[str, str]) -> Request:
    words = [word.strip() for word in env.get("EVERYTOKEN_KERNELS", "").lower().split(",")]
    words = [] if words in (["off"], ["none"], ["0"]) else [word for word in words if word]
    for word in words:
        if word not in ("auto", "all") and word.removeprefix("-") not in EXACT:
            raise ValueError(
                f"EVERYTOKEN_KERNELS has {word!r}. It takes off, auto, all, or names from "
                f"{', '.join(EXACT)}, with commas; -NAME leaves one out, as in auto,-fusions"
            )
    wanted = {*EXACT} if {"auto", "all"} & {*words} else {*words}
    if words and all(word.startswith("-") for word in words):
        raise ValueError("EVERYTOKEN_KERNELS only leaves kernels out: begin it with auto or all")
    int8_cache = _choice(env, "EVERYTOKEN_KV_CACHE", "int8") is not None
    prefill = _choice(env, "EVERYTOKEN_PREFILL", "int8", "fp8")
    if int8_cache:
        if any(f"-{name}" in words for name in ATTENTION):
            raise ValueError("EVERYTOKEN_KV_CACHE=int8 needs both of our attention kernels")
        wanted |= {*ATTENTION}
    kernels = [name for name in EXACT if name in wanted and f"-{name}" not in words]
    return Request((*kernels, *[EIGHT_BIT] * bool(prefill)), "auto" in words, int8_cache, prefill)


def read_versions_to_try(env: Mapping[str, str]) -> list[str]:
    """Versions of vLLM on which the operator wants the kernels, though we have not tested them."""
    return env.get("EVERYTOKEN_TRY_VLLM", "").replace(",", " ").split()


def read_steps_key(env: Mapping[str, str]) -> str | None:
    """The secret with which a proxy fetches the engine's steps. Without it none are recorded."""
    key = env.get("EVERYTOKEN_STEPS_KEY", "").strip()
    return None if key.lower() in ("", "off") else key


def read_max_gap_s(env: Mapping[str, str]) -> float | None:
    text = env.get("EVERYTOKEN_MAX_GAP", "").strip()
    if text.lower() in ("", "off"):
        return None
    try:
        if 0.001 <= float(text) <= 30:
            return float(text)
    except ValueError:
        pass
    raise ValueError(
        f"EVERYTOKEN_MAX_GAP takes off, or seconds from 0.001 to 30, such as 0.06, not {text!r}"
    )


def first_unsupported(features: Mapping[str, object]) -> str | None:
    """Takes each feature's name, and whether it is on."""
    return next((f"{name} is not supported" for name, used in features.items() if used), None)


def _choice(env: Mapping[str, str], name: str, *values: str) -> str | None:
    value = env.get(name, "").strip().lower()
    if value not in ("", "off", *values):
        raise ValueError(f"{name} takes {' or '.join(['off', *values])}, not {value!r}")
    return value if value in values else None
