# DCU_IMAGE=... docker compose -f compose.yaml -f compose.dcu.yaml up
services:
  engine:
    image: everytoken-engine:dcu
    build:
      target: accelerator
      args:
        BASE_IMAGE: ${DCU_IMAGE:?set it to the vendor's image with vLLM 0.18.1}
    command: >-
      ${ENGINE_MODEL:-Qwen/Qwen3.5-27B} --host 0.0.0.0 --port 8000
      --served-model-name Qwen3.5-27B
      --max-model-len 32768 --max-num-seqs 128 --max-num-batched-tokens 4096
      --dtype bfloat16 --gpu-memory-utilization 0.95
      --reasoning-parser qwen3 --enable-auto-tool-choice --tool-call-parser qwen3_coder
      --default-chat-template-kwargs '{"enable_thinking": false}'
      ${ENGINE_FLAGS:-}
    environment:
      EVERYTOKEN_KERNELS: ${EVERYTOKEN_KERNELS:-auto}
      # Recording steps patches the scheduler, which the locked flags forbid.
      EVERYTOKEN_STEPS_KEY: &steps-key ${EVERYTOKEN_STEPS_KEY:-off}
      VLLM_USE_NN: "0"  # or else Hygon's build transposes its weights, and they stay stock
      HIP_VISIBLE_DEVICES:
    devices: [/dev/kfd, /dev/mkfd, /dev/dri]
    volumes:
      - /opt/hyhal:/opt/hyhal:ro
    group_add: [video]
    ipc: host

  proxy:
    environment:
      EVERYTOKEN_STEPS_KEY: *steps-key
      # 1.5 times stock vLLM's P99 on 16-32K prompts, one at a time, in a third party's published run.
      EVERYTOKEN_SLO_TTFT: ${EVERYTOKEN_SLO_TTFT:-43}
      EVERYTOKEN_SLO_TPOT: ${EVERYTOKEN_SLO_TPOT:-0.107}
