# The engine on the CPU, the proxy, Prometheus and Grafana. docs/deploy.md lists the variables.
name: everytoken

services:
  engine:
    image: everytoken-engine:cpu
    pull_policy: build
    build:
      context: .
      dockerfile: docker/engine.Dockerfile
      target: cpu
    command: >-
      ${ENGINE_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct} --host 0.0.0.0 --port 8000
      ${ENGINE_FLAGS:-}
    environment:
      HF_HOME: /models
      TRITON_CACHE_DIR: /root/.cache/triton
      VLLM_NO_USAGE_STATS: "1"
      # Lets the proxy read the engine's steps, and sign tenants' shares for pacing. Clients reach the
      # engine only through the proxy, which passes on neither, so any word does.
      EVERYTOKEN_STEPS_KEY: &steps-key ${EVERYTOKEN_STEPS_KEY:-compose}
      # A name without a value is passed on if it is set.
      EVERYTOKEN_MAX_GAP:
      HF_ENDPOINT:
      HF_TOKEN:
      VLLM_API_KEY:
    volumes:
      - ${ENGINE_MODELS_DIR:-models}:/models
      - engine-cache:/root/.cache
    # vLLM's control routes take no key, so only the proxy can reach it.
    networks: [engine]
    # vLLM's processes talk through shared memory, of which Docker gives 64 MB.
    shm_size: 1gb
    init: true
    restart: unless-stopped
    healthcheck:
      test:
        - CMD
        - python3
        - -c
        - |
          from urllib.request import ProxyHandler, build_opener
          build_opener(ProxyHandler({})).open("http://127.0.0.1:8000/health")
      interval: 10s
      timeout: 5s
      start_period: 60m

  proxy:
    image: everytoken-proxy:local
    pull_policy: build
    build: &proxy-build
      context: .
      dockerfile: docker/proxy.Dockerfile
    command: [serve]
    environment:
      EVERYTOKEN_UPSTREAM: http://engine:8000
      EVERYTOKEN_ADMIN_HOST: 0.0.0.0
      EVERYTOKEN_METRICS_HOST: 0.0.0.0
      EVERYTOKEN_METRICS_PORT: "8092"
      EVERYTOKEN_TRACE_DIR: /traces
      EVERYTOKEN_STEPS_KEY: *steps-key
      EVERYTOKEN_SLO_TTFT: ${EVERYTOKEN_SLO_TTFT:-5}
      EVERYTOKEN_SLO_TPOT: ${EVERYTOKEN_SLO_TPOT:-0.5}
      EVERYTOKEN_ASK_USAGE:
      EVERYTOKEN_CAPTURE:
      EVERYTOKEN_CAPTURE_LOGPROBS:
      EVERYTOKEN_CAPTURE_MAX_AGE:
      EVERYTOKEN_CAPTURE_MAX_BYTES:
      EVERYTOKEN_INSPECTOR:
      EVERYTOKEN_LABEL:
      EVERYTOKEN_MAX_BODY_BYTES:
      EVERYTOKEN_MAX_CONNECTIONS:
      EVERYTOKEN_MAX_GAP:
      EVERYTOKEN_MAX_STREAMS:
      EVERYTOKEN_SECRET:
      EVERYTOKEN_TENANT:
      EVERYTOKEN_TENANT_WEIGHT:
      EVERYTOKEN_TOKEN_IDS:
      EVERYTOKEN_TRACE_IDS:
      EVERYTOKEN_TRACE_MAX_BYTES:
      OTEL_EXPORTER_OTLP_ENDPOINT:
      OTEL_EXPORTER_OTLP_HEADERS:
      OTEL_EXPORTER_OTLP_PROTOCOL:
      OTEL_RESOURCE_ATTRIBUTES:
      OTEL_SERVICE_NAME:
      OTEL_TRACES_SAMPLER:
      OTEL_TRACES_SAMPLER_ARG:
    ports:
      - 127.0.0.1:${EVERYTOKEN_PORT:-8000}:8000
      - 127.0.0.1:${EVERYTOKEN_ADMIN_PORT:-8090}:8090
    expose: ["8092"]
    volumes:
      - traces:/traces
      # The secret. It is apart from the traces, so that a copy of those does not give it away.
      - state:/state
      # Room for `explain`, on disk.
      - /tmp
    networks: [engine, default]
    # This also stops the proxy first, so that the engine outlives the streams that drain.
    depends_on:
      engine:
        condition: service_healthy
    stop_grace_period: 45s
    read_only: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    restart: unless-stopped
    healthcheck:
      test:
        - CMD
        - python3
        - -c
        - |
          from urllib.request import ProxyHandler, build_opener
          build_opener(ProxyHandler({})).open("http://127.0.0.1:8000/readyz")
      interval: 10s
      timeout: 5s
      start_period: 30s

  # The saved traces: docker compose run --rm --service-ports inspect [--since 1h]
  inspect:
    profiles: [inspect]
    image: everytoken-proxy:local
    build: *proxy-build
    entrypoint: [everytoken, inspect, /traces, --host, 0.0.0.0, --port, "8091"]
    environment:
      EVERYTOKEN_SECRET:
    ports:
      - 127.0.0.1:${INSPECT_PORT:-8091}:8091
    volumes: ["traces:/traces:ro", "state:/state:ro", /tmp]
    read_only: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]

  prometheus:
    image: prom/prometheus:v3.5.1
    ports:
      - 127.0.0.1:${PROMETHEUS_PORT:-9090}:9090
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 10s
      timeout: 5s
      start_period: 1m

  grafana:
    image: grafana/grafana:12.3.1
    environment:
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/everytoken.json
      GF_SECURITY_ADMIN_PASSWORD:
    ports:
      - 127.0.0.1:${GRAFANA_PORT:-3000}:3000
    volumes:
      - ./docker/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./docker/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    depends_on:
      prometheus:
        condition: service_healthy
    restart: unless-stopped
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 10s
      timeout: 5s
      start_period: 2m

networks:
  engine:

volumes:
  models:
  engine-cache:
  traces:
  state:
  prometheus:
  grafana:
