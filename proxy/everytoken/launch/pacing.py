"""`--max-gap`, which reaches the engine as a variable."""

from collections.abc import Mapping, Sequence

from everytoken.errors import UserError

VARIABLE = "EVERYTOKEN_MAX_GAP"
_LEAST_S, _MOST_S = 0.001, 30.0  # a larger number was meant as milliseconds


def parse_max_gap_s(text: str | None) -> float | None:
    if text is None or text.strip().lower() in ("", "off"):
        return None
    try:
        if _LEAST_S <= float(text) <= _MOST_S:
            return float(text)
    except ValueError:
        pass
    raise UserError(
        f"--max-gap ({VARIABLE}) takes off, or seconds from {_LEAST_S:g} to {_MOST_S:g}, such as"
        f" 0.06, not {text!r}"
    )


def check(env: Mapping[str, str], profile: str | None, vllm_flags: Sequence[str]) -> None:
    if any(flag.partition("=")[0] == "--max-gap" for flag in vllm_flags):
        raise UserError(f"vLLM has no --max-gap: give it before the --, or set {VARIABLE}")
    if parse_max_gap_s(env.get(VARIABLE)) and profile == "bench":
        raise UserError(
            f"--max-gap ({VARIABLE}) changes the scheduler, which the contest's rules forbid:"
            " drop it, or --profile bench"
        )
