"""The options of `vllm serve` 0.18.1, by the values they take. A test compares them with vLLM's.

All are needed, because vLLM accepts any prefix that only one option has.
"""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Each also has a --no- form.
SWITCHES = _names("""
    allow-credentials allow-deprecated-quantization async-scheduling calculate-kv-scales
    cudagraph-metrics data-parallel-external-lb data-parallel-hybrid-lb disable-cascade-attn
    disable-chunked-mm-input disable-custom-all-reduce disable-fastapi-docs
    disable-frontend-multiprocessing disable-hybrid-kv-cache-manager
    disable-nccl-for-dp-synchronization disable-sliding-window disable-uvicorn-access-log
    enable-auto-tool-choice enable-chunked-prefill enable-dbo enable-elastic-ep
    enable-ep-weight-filter enable-eplb enable-expert-parallel enable-flashinfer-autotune
    enable-force-include-usage enable-layerwise-nvtx-tracing enable-log-deltas enable-log-outputs
    enable-log-requests enable-logging-iteration-details enable-lora enable-mfu-metrics
    enable-mm-embeds enable-offline-docs enable-prefix-caching enable-prompt-embeds
    enable-prompt-tokens-details enable-request-id-headers enable-return-routed-experts
    enable-server-load-tracking enable-sleep-mode enable-ssl-refresh enable-tokenizer-info-endpoint
    enable-tower-connector-lora enforce-eager exclude-tools-when-tool-choice-none
    fail-on-environ-validation fully-sharded-loras interleave-mm-strings kv-cache-metrics
    kv-sharing-fast-prefill language-model-only log-error-stack mm-encoder-only
    ray-workers-use-nsight return-tokens-as-token-ids skip-mm-profiling skip-tokenizer-init
    specialize-active-lora tokens-only trust-remote-code trust-request-chat-template
    use-tqdm-on-load
""")

# No value and no --no- form.
BARE = _names("""
    aggregate-engine-logging disable-log-stats grpc headless help
""")

# One value or more.
LISTS = _names("""
    allowed-media-domains api-key collect-detailed-traces cpu-offload-params cudagraph-capture-sizes
    ignore-patterns logits-processors lora-modules offload-params served-model-name
""")

# Exactly one value.
VALUES = _names("""
    additional-config all2all-backend allowed-headers allowed-local-media-path allowed-methods
    allowed-origins api-server-count attention-backend attention-config block-size chat-template
    chat-template-content-format code-revision compilation-config config config-format convert
    cp-kv-cache-interleave-size cpu-offload-gb data-parallel-address data-parallel-backend
    data-parallel-rank data-parallel-rpc-port data-parallel-size data-parallel-size-local
    data-parallel-start-rank dbo-decode-token-threshold dbo-prefill-token-threshold dcp-comm-backend
    dcp-kv-cache-interleave-size decode-context-parallel-size default-chat-template-kwargs
    default-mm-loras disable-access-log-for-endpoints distributed-executor-backend
    distributed-timeout-seconds download-dir dtype ec-transfer-config eplb-config
    expert-placement-strategy gdn-prefill-backend generation-config gpu-memory-utilization
    h11-max-header-count h11-max-incomplete-event-size hf-config-path hf-overrides host
    io-processor-plugin kernel-config kv-cache-dtype kv-cache-memory-bytes kv-cache-metrics-sample
    kv-events-config kv-offloading-backend kv-offloading-size kv-transfer-config limit-mm-per-prompt
    load-format log-config-file logprobs-mode long-prefill-token-threshold lora-dtype
    mamba-block-size mamba-cache-dtype mamba-cache-mode mamba-ssm-cache-dtype master-addr
    master-port max-cpu-loras max-cudagraph-capture-size max-log-len max-logprobs
    max-long-partial-prefills max-lora-rank max-loras max-model-len max-num-batched-tokens
    max-num-partial-prefills max-num-seqs max-parallel-loading-workers media-io-kwargs middleware
    mm-encoder-attn-backend mm-encoder-tp-mode mm-processor-cache-gb mm-processor-cache-type
    mm-processor-kwargs mm-shm-cache-max-object-size-mb model model-impl model-loader-extra-config
    moe-backend nnodes node-rank num-gpu-blocks-override offload-backend offload-group-size
    offload-num-in-group offload-prefetch-step optimization-level otlp-traces-endpoint
    override-attention-dtype override-generation-config performance-mode pipeline-parallel-size
    pooler-config port prefill-context-parallel-size prefix-caching-hash-algo profiler-config
    pt-load-map-location quantization reasoning-parser reasoning-parser-plugin response-role
    revision root-path runner safetensors-load-strategy scheduler-cls scheduling-policy seed
    show-hidden-metrics-for-version shutdown-timeout speculative-config ssl-ca-certs ssl-cert-reqs
    ssl-certfile ssl-ciphers ssl-keyfile stream-interval structured-outputs-config
    tensor-parallel-size tokenizer tokenizer-mode tokenizer-revision tool-call-parser
    tool-parser-plugin tool-server ubatch-size uds uvicorn-log-level video-pruning-rate
    weight-transfer-config worker-cls worker-extension-cls
""")

# One value or none.
OPTIONAL = _names("hf-token")

SHORT = {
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
}
