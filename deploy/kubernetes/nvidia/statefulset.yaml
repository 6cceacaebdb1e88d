apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: everytoken
spec:
  template:
    spec:
      containers:
        - name: engine
          image: everytoken-engine:nvidia
          env:
            - name: EVERYTOKEN_KERNELS
              value: auto
          resources:
            requests:
              cpu: "4"
              memory: 32Gi
            limits:
              nvidia.com/gpu: "1"
        - name: proxy
          env:
            - name: EVERYTOKEN_SLO_TTFT
              value: "2"
            - name: EVERYTOKEN_SLO_TPOT
              value: "0.05"
