# For the Prometheus Operator: the two jobs of deploy/prometheus/prometheus.yml.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: everytoken
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: everytoken
  podMetricsEndpoints:
    - port: metrics
      path: /metrics
      interval: 15s
      relabelings:
        - targetLabel: job
          replacement: everytoken
        - targetLabel: instance
          sourceLabels: [__meta_kubernetes_pod_name]
      # The operator sets a label `endpoint` of its own, which would displace the proxy's.
      honorLabels: true
    - port: http
      path: /metrics/engine
      interval: 15s
      relabelings:
        - targetLabel: job
          replacement: everytoken-engine
        - targetLabel: instance
          sourceLabels: [__meta_kubernetes_pod_name]
