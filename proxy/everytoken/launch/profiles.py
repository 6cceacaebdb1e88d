"""Launch profiles: named sets of vLLM settings."""

from dataclasses import replace

from everytoken.errors import UserError
from everytoken.launch.flags import Flags, Value
from everytoken.launch.rules import LOCKED_SIZES, breaches, model_config

NOTICES = {
    "bench": "profile bench: the contest's locked flags are set",
    "dev": "profile dev: no compilation and no graphs, for a quick start; its figures do not count",
}

_BENCH: dict[str, Value] = {**LOCKED_SIZES, "dtype": "bfloat16", "gpu-memory-utilization": "0.95"}
_QWEN_SERVICE: dict[str, Value] = {
    "reasoning-parser": "qwen3",
    "enable-auto-tool-choice": True,
    "tool-call-parser": "qwen3_coder",
    "default-chat-template-kwargs": '{"enable_thinking": false}',
}
_DEV: dict[str, Value] = {
    "enforce-eager": True,
    "optimization-level": "0",
    "skip-mm-profiling": True,
}


def apply_profile(profile: str | None, flags: Flags) -> Flags:
    """Put the profile's settings under the user's. `bench` refuses any that break a rule."""
    if profile is None:
        return flags
    if profile not in NOTICES:
        raise UserError(f"there is no profile {profile!r}: choose {' or '.join(NOTICES)}")
    if profile == "dev":
        return replace(flags, settings=_DEV | flags.settings)
    if broken := breaches(flags):
        reasons = "; ".join(map(str, broken))
        raise UserError(
            f"profile bench refuses: {reasons}. These are the contest's rules: "
            "without --profile bench, none applies"
        )
    # Qwen's parsers fail every request to a model whose tokenizer lacks their tags.
    family = str(model_config(flags.model).get("model_type", flags.model))
    service = _QWEN_SERVICE if "qwen3" in family.lower() else {}
    return replace(flags, settings=_BENCH | service | flags.settings)
