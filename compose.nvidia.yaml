# docker compose -f compose.yaml -f compose.nvidia.yaml up
services:
  engine:
    image: everytoken-engine:nvidia
    build:
      target: accelerator
    environment:
      EVERYTOKEN_KERNELS: ${EVERYTOKEN_KERNELS:-auto}
    ipc: host
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  proxy:
    environment:
      EVERYTOKEN_SLO_TTFT: ${EVERYTOKEN_SLO_TTFT:-2}
      EVERYTOKEN_SLO_TPOT: ${EVERYTOKEN_SLO_TPOT:-0.05}
