"""The options of `vllm serve` in each version that we know. A test compares them with vLLM's.

All are needed, because vLLM accepts any prefix that only one option has.
"""

import importlib.metadata
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Options:
    version: str
    switches: frozenset[str]  # each also has a --no- form
    bare: frozenset[str]  # no value and no --no- form
    lists: frozenset[str]  # one value or more
    values: frozenset[str]  # exactly one value
    optional: frozenset[str]  # one value or none
    short: Mapping[str, str]
    aliases: Mapping[str, str] = field(default_factory=dict)
    has_inverses: bool = False  # --enable-x also has --disable-x, and the other way round
    has_dotted_sizes: bool = False  # --a.b 4k is 4000, where it was text
    reads_false: bool = False  # `x: false` in a config file is --no-x, where it was dropped

    @property
    def names(self) -> frozenset[str]:
        return self.switches | self.bare | self.lists | self.values | self.optional


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _changed(earlier: Options, *, dropped: frozenset[str] = frozenset(), **new: Any) -> Options:
    """Names in `new` join those of the earlier version. Its other fields replace the earlier."""
    for shape in ("switches", "bare", "lists", "values", "optional"):
        new[shape] = (getattr(earlier, shape) - dropped) | new.get(shape, frozenset())
    return replace(earlier, **new)


OLDEST = Options(
    version="0.18.1",
    switches=_names("""
        allow-credentials allow-deprecated-quantization async-scheduling calculate-kv-scales
        cudagraph-metrics data-parallel-external-lb data-parallel-hybrid-lb disable-cascade-attn
        disable-chunked-mm-input disable-custom-all-reduce disable-fastapi-docs
        disable-frontend-multiprocessing disable-hybrid-kv-cache-manager
        disable-nccl-for-dp-synchronization disable-sliding-window disable-uvicorn-access-log
        enable-auto-tool-choice enable-chunked-prefill enable-dbo enable-elastic-ep
        enable-ep-weight-filter enable-eplb enable-expert-parallel enable-flashinfer-autotune
        enable-force-include-usage enable-layerwise-nvtx-tracing enable-log-deltas
        enable-log-outputs enable-log-requests enable-logging-iteration-details enable-lora
        enable-mfu-metrics enable-mm-embeds enable-offline-docs enable-prefix-caching
        enable-prompt-embeds enable-prompt-tokens-details enable-request-id-headers
        enable-return-routed-experts enable-server-load-tracking enable-sleep-mode
        enable-ssl-refresh enable-tokenizer-info-endpoint enable-tower-connector-lora enforce-eager
        exclude-tools-when-tool-choice-none fail-on-environ-validation fully-sharded-loras
        interleave-mm-strings kv-cache-metrics kv-sharing-fast-prefill language-model-only
        log-error-stack mm-encoder-only ray-workers-use-nsight return-tokens-as-token-ids
        skip-mm-profiling skip-tokenizer-init specialize-active-lora tokens-only trust-remote-code
        trust-request-chat-template use-tqdm-on-load
    """),
    bare=_names("""
        aggregate-engine-logging disable-log-stats grpc headless help
    """),
    lists=_names("""
        allowed-media-domains api-key collect-detailed-traces cpu-offload-params
        cudagraph-capture-sizes ignore-patterns logits-processors lora-modules offload-params
        served-model-name
    """),
    optional=_names("hf-token"),
    values=_names("""
        additional-config all2all-backend allowed-headers allowed-local-media-path allowed-methods
        allowed-origins api-server-count attention-backend attention-config block-size chat-template
        chat-template-content-format code-revision compilation-config config config-format convert
        cp-kv-cache-interleave-size cpu-offload-gb data-parallel-address data-parallel-backend
        data-parallel-rank data-parallel-rpc-port data-parallel-size data-parallel-size-local
        data-parallel-start-rank dbo-decode-token-threshold dbo-prefill-token-threshold
        dcp-comm-backend dcp-kv-cache-interleave-size decode-context-parallel-size
        default-chat-template-kwargs default-mm-loras disable-access-log-for-endpoints
        distributed-executor-backend distributed-timeout-seconds download-dir dtype
        ec-transfer-config eplb-config expert-placement-strategy gdn-prefill-backend
        generation-config gpu-memory-utilization h11-max-header-count h11-max-incomplete-event-size
        hf-config-path hf-overrides host io-processor-plugin kernel-config kv-cache-dtype
        kv-cache-memory-bytes kv-cache-metrics-sample kv-events-config kv-offloading-backend
        kv-offloading-size kv-transfer-config limit-mm-per-prompt load-format log-config-file
        logprobs-mode long-prefill-token-threshold lora-dtype mamba-block-size mamba-cache-dtype
        mamba-cache-mode mamba-ssm-cache-dtype master-addr master-port max-cpu-loras
        max-cudagraph-capture-size max-log-len max-logprobs max-long-partial-prefills max-lora-rank
        max-loras max-model-len max-num-batched-tokens max-num-partial-prefills max-num-seqs
        max-parallel-loading-workers media-io-kwargs middleware mm-encoder-attn-backend
        mm-encoder-tp-mode mm-processor-cache-gb mm-processor-cache-type mm-processor-kwargs
        mm-shm-cache-max-object-size-mb model model-impl model-loader-extra-config moe-backend
        nnodes node-rank num-gpu-blocks-override offload-backend offload-group-size
        offload-num-in-group offload-prefetch-step optimization-level otlp-traces-endpoint
        override-attention-dtype override-generation-config performance-mode pipeline-parallel-size
        pooler-config port prefill-context-parallel-size prefix-caching-hash-algo profiler-config
        pt-load-map-location quantization reasoning-parser reasoning-parser-plugin response-role
        revision root-path runner safetensors-load-strategy scheduler-cls scheduling-policy seed
        show-hidden-metrics-for-version shutdown-timeout speculative-config ssl-ca-certs
        ssl-cert-reqs ssl-certfile ssl-ciphers ssl-keyfile stream-interval structured-outputs-config
        tensor-parallel-size tokenizer tokenizer-mode tokenizer-revision tool-call-parser
        tool-parser-plugin tool-server ubatch-size uds uvicorn-log-level video-pruning-rate
        weight-transfer-config worker-cls worker-extension-cls
    """),
    short={
        "api-server-count": "-asc",
        "attention-config": "-ac",
        "compilation-config": "-cc",
        "data-parallel-address": "-dpa",
        "data-parallel-backend": "-dpb",
        "data-parallel-external-lb": "-dpe",
        "data-parallel-hybrid-lb": "-dph",
        "data-parallel-rank": "-dpn",
        "data-parallel-rpc-port": "-dpp",
        "data-parallel-size": "-dp",
        "data-parallel-size-local": "-dpl",
        "data-parallel-start-rank": "-dpr",
        "decode-context-parallel-size": "-dcp",
        "enable-expert-parallel": "-ep",
        "help": "-h",
        "nnodes": "-n",
        "node-rank": "-r",
        "pipeline-parallel-size": "-pp",
        "prefill-context-parallel-size": "-pcp",
        "quantization": "-q",
        "tensor-parallel-size": "-tp",
    },
)

V0_21 = _changed(
    OLDEST,
    version="0.21.0",
    dropped=_names("disable-frontend-multiprocessing"),
    switches=_names("""
        enable-flash-late-interaction enable-mamba-cache-stochastic-rounding numa-bind
        scheduler-reserve-full-isl
    """),
    lists=_names("""
        kv-cache-dtype-skip-layers lora-target-modules numa-bind-cpus numa-bind-nodes
    """),
    values=_names("""
        fingerprint-mode fingerprint-value ir-op-priority mamba-backend mamba-cache-philox-rounds
        mm-encoder-attn-dtype mm-encoder-fp8-scale-path mm-encoder-fp8-scale-save-margin
        mm-encoder-fp8-scale-save-path mm-tensor-ipc reasoning-config renderer-num-workers
        safetensors-prefetch-block-size safetensors-prefetch-num-threads
    """),
    short={**OLDEST.short, "speculative-config": "-sc"},
    has_dotted_sizes=True,
)
V0_35 = _changed(
    V0_21,
    version="0.35.0",
    dropped=_names("""
        calculate-kv-scales disable-cascade-attn log-config-file mamba-cache-mode
        max-long-partial-prefills max-num-partial-prefills override-attention-dtype
    """),
    switches=_names("""
        checkpoint-prepare-on-startup cohere-is-reasoning-model dcp-q-replicate
        enable-batch-sharded-sampling enable-cumem-allocator enable-extensible-kv-cache
        enable-fault-tolerance enable-hc-sp enable-lora-embedding-modules
        enable-mamba-shared-prefix-checkpoint enable-mixed-moe-lora-format enable-moe-shared-loras
        enable-nccl-comm-suspend enable-per-request-metrics enable-scale-out enable-shm-tensor-arena
        enable-trace-replay jit-monitor-verbose long-prefill-token-threshold-adaptive
        mm-device-do-normalize monokernel return-sampling-mask shuffle-safetensors-files
        sleep-mode-offload-cudagraph swa-bounded-replay trust-request-mm-kwargs use-fp64-gumbel
        use-replayssm
    """),
    bare=_names("data-parallel-multi-port-external-lb"),
    lists=_names("masked-token-ids sleep-preserve-parameter-names"),
    values=_names("""
        anthropic-disabled-thinking-effort async-scheduling-depth aux-output-config
        cache-aware-admission-threshold cache-aware-admission-window cohere-format
        cpu-distributed-timeout-seconds custom-histogram-buckets
        data-parallel-coordinator-startup-timeout-seconds data-parallel-supervisor-port dbo-schedule
        device-ids diffusion-config dp-supervisor-probe-failure-threshold
        dp-supervisor-probe-interval-s dp-supervisor-probe-timeout-s dp-sync-interval
        ec-events-config ec-manager-config elastic-ep-max-dp-size encoder-cache-size engram-config
        fault-tolerance-config grpc-port headless-client-handshake-address jit-monitor-mode
        kda-decode-backend kda-prefill-backend linear-backend log-level logging-config
        lora-split-k-reduction mamba-prefill-backend mamba-ssu-algorithm max-async-kv-loads-per-step
        max-expert-lora-rank max-lora-cls-labels max-num-active-seqs max-num-inflight-kv-loads
        max-num-queued-reqs max-num-queued-tokens max-num-scheduled-tokens max-tokenize-tokens
        mm-hasher-algorithm mm-ipc-gpu-memory-gb mm-processor-device mm-shm-cache-buffer-name
        mm-tensor-refs-config model-class-overrides per-request-spec-decode-metrics
        pp-microbatch-min-tokens prefill-schedule-interval prefix-cache-retention-interval
        prefix-match-unit quantization-config reasoning-effort-map replayssm-buffer-len
        sleep-mode-backend sparse-indexer-topk-backend spec-method spec-model spec-tokens
        sse-keep-alive-interval tool-strict-level video-pruning-method watchdog-config watermark
        watermark-config
    """),
    short={
        **V0_21.short,
        "data-parallel-multi-port-external-lb": "-dpm",
        "diffusion-config": "-dc",
    },
    aliases={"gpu-memory-utilization": "--device-memory-utilization"},
    has_inverses=True,
    reads_false=True,
)
LATEST = _changed(
    V0_35,
    version="0.36.0",
    switches=_names("""
        enable-prefill-hold enable-prompt-token-ids mm-encoder-fp8-scale-save-every-wrap
        release-weight-page-cache
    """),
    values=_names("""
        all2all-timeout-seconds endpoint-plugin-stop-timeout model-share-config
        prefill-hold-max-wait prefill-hold-ttft-weight
    """),
)
KNOWN = (OLDEST, V0_21, V0_35, LATEST)


def options_of(version: str) -> Options:
    """Those of the newest known version that is not newer than `version`, or else the oldest."""
    return next((o for o in reversed(KNOWN) if _series(o.version) <= _series(version)), OLDEST)


def installed_options() -> Options:
    try:
        return options_of(importlib.metadata.version("vllm"))
    except importlib.metadata.PackageNotFoundError:
        return OLDEST


def _series(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
