FROM python:3.12.12-slim-bookworm AS build
COPY pyproject.toml README.md LICENSE /src/
COPY proxy /src/proxy
COPY engine_ext /src/engine_ext
COPY kernels /src/kernels
COPY dashboards/everytoken.json /src/dashboards/
COPY deploy/prometheus/rules.yml /src/deploy/prometheus/
RUN python3 -m venv --without-pip /opt/everytoken
RUN python3 -m pip --python /opt/everytoken/bin/python install --no-cache-dir "/src[otel]"

FROM python:3.12.12-slim-bookworm
COPY --from=build /opt/everytoken /opt/everytoken
# A new volume takes its owner from the folder that it covers.
RUN install -d -o 10001 -g 10001 /traces /state
ENV PATH=/opt/everytoken/bin:$PATH EVERYTOKEN_HOST=0.0.0.0 XDG_STATE_HOME=/state
USER 10001:10001
EXPOSE 8000
ENTRYPOINT ["everytoken"]
CMD ["serve"]
