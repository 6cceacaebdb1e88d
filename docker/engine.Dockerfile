# vLLM with the plugin. The target `cpu` installs vLLM; `accelerator` keeps that of BASE_IMAGE.
ARG BASE_IMAGE=vllm/vllm-openai:v0.36.0

FROM python:3.12.12-slim-bookworm AS wheel
COPY pyproject.toml README.md LICENSE /src/
COPY proxy /src/proxy
COPY engine_ext /src/engine_ext
COPY kernels /src/kernels
COPY dashboards/everytoken.json /src/dashboards/
COPY deploy/prometheus/rules.yml /src/deploy/prometheus/
RUN python3 -m pip wheel --no-cache-dir --no-deps --wheel-dir /wheels /src

FROM python:3.12.12-slim-bookworm AS cpu
# A layer of its own, so that an edit to the source does not download these gigabytes again.
RUN python3 -m pip install --no-cache-dir vllm==0.18.1
COPY --from=wheel /wheels /wheels
RUN python3 -m pip install --no-cache-dir /wheels/*.whl
COPY docker/start-engine /opt/start-engine
ENV EVERYTOKEN_CPU=1
ENTRYPOINT ["bash", "/opt/start-engine"]

FROM ${BASE_IMAGE} AS accelerator
COPY --from=wheel /wheels /wheels
# Without dependencies or an index, pip cannot replace the image's vLLM, torch or Triton.
RUN python3 -m pip install --no-cache-dir --no-deps --no-index /wheels/*.whl
COPY docker/start-engine /opt/start-engine
# As under `everytoken serve`, the plugin fits the sequences and the context where no flag sets them.
ENV _EVERYTOKEN_FIT=1
ENTRYPOINT ["bash", "/opt/start-engine"]
