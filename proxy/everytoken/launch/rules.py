"""The contest's rules: settings that must be left alone, and those that must not be used."""

import json
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, Literal

from everytoken.launch.flags import Flags, Value, decoded, size_of, write_flags

Kind = Literal["locked", "forbidden"]

LOCKED_SIZES = {
    "max-model-len": "32768",
    "max-num-seqs": "128",
    "max-num-batched-tokens": "4096",
}
_TARGET_MODEL = "Qwen/Qwen3.5-27B"
_UNSET: tuple[Any, ...] = ("", "None", None, {})  # what vLLM reads as no value


@dataclass(frozen=True)
class Finding:
    """A setting that a rule covers."""

    name: str
    spelled: str  # the option and its value
    kind: Kind
    broken: bool
    reason: str
    source: str | None = None  # the config file that holds it

    def __str__(self) -> str:
        where = f" (in {self.source})" if self.source else ""
        return f"{self.spelled}{where} is {self.kind}: {self.reason}"


@dataclass(frozen=True)
class _Rule:
    kind: Kind
    reason: str
    accepted: tuple[Any, ...]  # values that leave things as they are


def _locked(reason: str, accepted: dict[str, tuple[Any, ...]]) -> dict[str, _Rule]:
    return {name: _Rule("locked", reason, values) for name, values in accepted.items()}


def _forbidden(reason: str, accepted: dict[str, tuple[Any, ...]]) -> dict[str, _Rule]:
    return {name: _Rule("forbidden", reason, values) for name, values in accepted.items()}


_OFF = (False,)
_AUTO = ("auto",)
_SPECULATION = "speculative decoding"
_WEIGHTS = "weights may not be quantised or converted"
_RULES: dict[str, _Rule] = {
    **{
        name: _Rule("locked", f"it must be {size}", (int(size),))
        for name, size in LOCKED_SIZES.items()
    },
    **_locked(
        "scheduler settings stay at vLLM's defaults",
        {
            "max-num-partial-prefills": (1,),
            "max-long-partial-prefills": (1,),
            "long-prefill-token-threshold": (0,),
            "scheduling-policy": ("fcfs",),
            "disable-chunked-mm-input": _OFF,
            "stream-interval": (1,),
            "long-prefill-token-threshold-adaptive": _OFF,
            "max-num-scheduled-tokens": _UNSET,
            "max-num-active-seqs": _UNSET,
            "max-num-inflight-kv-loads": _UNSET,
            "max-async-kv-loads-per-step": _UNSET,
            "max-num-queued-reqs": _UNSET,
            "max-num-queued-tokens": _UNSET,
            "encoder-cache-size": _UNSET,
            "pp-microbatch-min-tokens": (4096,),
            "scheduler-reserve-full-isl": (True,),
            "watermark": (0,),
            "prefill-schedule-interval": (1,),
            "enable-prefill-hold": _OFF,
            "prefill-hold-ttft-weight": (1,),
            "prefill-hold-max-wait": (1,),
            "cache-aware-admission-window": (0,),
            "cache-aware-admission-threshold": (0.5,),
            "async-scheduling-depth": (2,),
            # vLLM chooses these by model and card, so any value overrides it.
            "enable-chunked-prefill": (),
            "disable-hybrid-kv-cache-manager": (),
            "async-scheduling": (),
        },
    ),
    **_locked(
        "the model may not change",
        {"revision": _UNSET, "code-revision": _UNSET, "hf-config-path": _UNSET},
    ),
    **_locked(
        "the tokenizer may not change",
        {
            "tokenizer": _UNSET,
            "tokenizer-revision": _UNSET,
            "tokenizer-mode": _AUTO,
            "skip-tokenizer-init": _OFF,
        },
    ),
    **_locked(
        "the chat template may not change, and thinking stays off",
        {
            "chat-template": _UNSET,
            "chat-template-content-format": _AUTO,
            "default-chat-template-kwargs": ({"enable_thinking": False},),
        },
    ),
    **_locked("the served name is the model's own", {"served-model-name": ()}),
    **_locked(
        "sampling and max_tokens may not change",
        {
            "generation-config": _AUTO,
            "override-generation-config": (*_UNSET, {"temperature": 0}),
            "logits-processors": (),
            "masked-token-ids": (),
            "watermark-config": _UNSET,
            "diffusion-config": _UNSET,
            "reasoning-config": _UNSET,
            "reasoning-effort-map": _UNSET,
            "enable-trace-replay": _OFF,
        },
    ),
    **_locked(
        "the request and response format may not change",
        {
            "reasoning-parser": ("qwen3",),
            "tool-call-parser": ("qwen3_coder",),
            "enable-auto-tool-choice": (True,),
            "reasoning-parser-plugin": _UNSET,
            "tool-parser-plugin": _UNSET,
            "io-processor-plugin": _UNSET,
            "structured-outputs-config": _UNSET,
            "response-role": ("assistant",),
            "return-tokens-as-token-ids": _OFF,
            "enable-force-include-usage": _OFF,
            "enable-prompt-tokens-details": _OFF,
            "tokens-only": _OFF,
            "enable-prompt-token-ids": _OFF,
            "tool-strict-level": (*_UNSET, "auto"),
            "enable-per-request-metrics": _OFF,
            "per-request-spec-decode-metrics": ("none",),
            "return-sampling-mask": _OFF,
            "enable-return-routed-experts": _OFF,
            "aux-output-config": _UNSET,
            "sse-keep-alive-interval": (0,),
            "fingerprint-mode": ("full",),
            "fingerprint-value": _UNSET,
        },
    ),
    **_forbidden(
        _SPECULATION,
        dict.fromkeys(("speculative-config", "spec-method", "spec-model", "spec-tokens"), _UNSET),
    ),
    **_forbidden(
        _WEIGHTS,
        {"quantization": _UNSET, "quantization-config": _UNSET, "dtype": ("auto", "bfloat16")},
    ),
    **_forbidden(
        "the model's own weights must be loaded, in their own format",
        {
            "load-format": ("auto", "hf", "safetensors", "fastsafetensors", "runai_streamer"),
            "model-share-config": _UNSET,
        },
    ),
    **_forbidden(
        "the model may not be restructured",
        {
            "hf-overrides": _UNSET,
            "model-class-overrides": _UNSET,
            "convert": ("auto", "none"),
            "runner": ("auto", "generate"),
        },
    ),
    **_forbidden(
        "layers and tokens may not be skipped",
        {"kv-sharing-fast-prefill": _OFF, "video-pruning-rate": (*_UNSET, 0)},
    ),
    **_forbidden("the scheduler may not be replaced", {"scheduler-cls": _UNSET}),
    **_forbidden(
        "extra models and adapters",
        {"enable-lora": _OFF, "lora-modules": (), "default-mm-loras": _UNSET},
    ),
    **_forbidden(
        "the service's interface may not be bypassed",
        {"middleware": (), "grpc": (), "grpc-port": _UNSET, "headless": ()},
    ),
}
# Options of other vLLM versions and vendors' builds, known by the look of their names.
_FOREIGN = {
    re.compile(r"specul|^--spec-|ngram|draft"): _Rule("forbidden", _SPECULATION, ()),
    re.compile(r"schedul|preemption"): _RULES["async-scheduling"],
    re.compile(r"^--rope-"): _RULES["hf-overrides"],
}
_SCHEDULER_VARIABLES = ("EVERYTOKEN_STEPS_KEY", "EVERYTOKEN_MAX_GAP")
_CHECKPOINT_KEYS = {
    "quantization_config": _WEIGHTS,
    "compression_config": _WEIGHTS,
    "speculators_config": _SPECULATION,
}
# What publishers put in the name of a quantised checkpoint.
_QUANTISED_NAME = re.compile(
    r"(?<![a-z0-9])((nv|mx)?fp[48]|int[48]|w[48]a\d+|[48]bit|awq|gptq|gguf|bnb)(?![a-z0-9])", re.I
)


def review(flags: Flags) -> list[Finding]:
    """Every locked or forbidden setting that `flags` touches, broken or not."""
    findings = _review_checkpoint(flags.model)
    for name, value in flags.settings.items():
        if rule := _RULES.get(name):
            findings.append(
                Finding(
                    name=name,
                    spelled=spell(name, value),
                    kind=rule.kind,
                    broken=not _is_accepted(name, value, rule, flags.model),
                    reason=rule.reason,
                    source=flags.sources.get(name),
                )
            )
    for option in (word.partition("=")[0] for word in flags.unknown if word.startswith("--")):
        if rule := next((rule for look, rule in _FOREIGN.items() if look.search(option)), None):
            findings.append(
                Finding(
                    name=option[2:], spelled=option, kind=rule.kind, broken=True, reason=rule.reason
                )
            )
    return findings


def review_variables(variables: Mapping[str, str]) -> list[Finding]:
    """Those that put the plugin into the scheduler. One is a secret, so no value is shown."""
    reason = "the plugin then enters the scheduler, which may not be edited"
    return [
        Finding(name=name, spelled=name, kind="forbidden", broken=True, reason=reason)
        for name in _SCHEDULER_VARIABLES
        if variables.get(name, "").strip().lower() not in ("", "off")
    ]


def breaches(flags: Flags) -> list[Finding]:
    """The findings that break a rule."""
    return [finding for finding in review(flags) if finding.broken]


def takes_no_value(name: str) -> bool:
    """Whether any value of this setting breaks its rule."""
    rule = _RULES.get(name)
    return name != "served-model-name" and (rule is None or rule.accepted in ((), _UNSET))


def spell(name: str, value: Value) -> str:
    """One setting as a person would type it."""
    words = [f"--{name}", value] if isinstance(value, str) else write_flags({name: value})
    return shlex.join(words)


def model_config(model: str | None) -> dict[str, Any]:
    """The config.json of a model in a local folder; empty for any other model."""
    try:
        config = json.loads(Path(model, "config.json").read_bytes()) if model else {}
    except (OSError, ValueError, RecursionError):
        return {}
    return config if isinstance(config, dict) else {}


def _is_accepted(name: str, value: Value, rule: _Rule, model: str | None) -> bool:
    if name == "served-model-name":
        own = [full for full in (model, _TARGET_MODEL) if full]
        return any(value in ([full], [PurePath(full).name]) for full in own)
    return _meaning(value) in rule.accepted


def _meaning(value: Value) -> Any:
    if not isinstance(value, str):
        return value
    if (size := size_of(value)) is not None:
        return size
    try:
        return int(value)
    except ValueError:
        return decoded(value)


def _review_checkpoint(model: str | None) -> list[Finding]:
    """A checkpoint can turn on, with no flag, what the flags may not."""
    config = model_config(model)
    if model and not config and (sign := _QUANTISED_NAME.search(PurePath(model).name)):
        reason = f"its name says {sign[0]}, and {_WEIGHTS}"
        return [Finding(name="model", spelled=model, kind="forbidden", broken=True, reason=reason)]
    if isinstance(text_config := config.get("text_config"), dict):
        config = text_config | config
    return [
        Finding(
            name="model",
            spelled=key,
            kind="forbidden",
            broken=True,
            reason=reason,
            source=f"{model}/config.json",
        )
        for key, reason in _CHECKPOINT_KEYS.items()
        if config.get(key)
    ]
