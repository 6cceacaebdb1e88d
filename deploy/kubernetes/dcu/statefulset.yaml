apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: everytoken
spec:
  template:
    spec:
      containers:
        - name: engine
          image: everytoken-engine:dcu
          args:
            - Qwen/Qwen3.5-27B
            - --host=127.0.0.1
            - --port=8001
            - --served-model-name=Qwen3.5-27B
            - --max-model-len=32768
            - --max-num-seqs=128
            - --max-num-batched-tokens=4096
            - --dtype=bfloat16
            - --gpu-memory-utilization=0.95
            - --reasoning-parser=qwen3
            - --enable-auto-tool-choice
            - --tool-call-parser=qwen3_coder
            - '--default-chat-template-kwargs={"enable_thinking": false}'
          env:
            - name: EVERYTOKEN_KERNELS
              value: auto
            - name: VLLM_USE_NN  # or else Hygon's build transposes its weights, and they stay stock
              value: "0"
            # Recording steps patches the scheduler, which the locked flags forbid.
            - name: EVERYTOKEN_STEPS_KEY
              $patch: delete
          resources:
            requests:
              cpu: "4"
              memory: 32Gi
            limits:
              hygon.com/dcu: "1"
          volumeMounts:
            - name: hyhal
              mountPath: /opt/hyhal
              readOnly: true
        - name: proxy
          env:
            - name: EVERYTOKEN_SLO_TTFT
              value: "43"
            - name: EVERYTOKEN_SLO_TPOT
              value: "0.107"
            - name: EVERYTOKEN_STEPS_KEY
              $patch: delete
      volumes:
        - name: hyhal
          hostPath:
            path: /opt/hyhal
            type: Directory
