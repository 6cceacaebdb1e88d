# The metrics port names tenants and asks for no key, so only Prometheus may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: everytoken
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: everytoken
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: http
    - ports:
        - port: metrics
      from:
        - namespaceSelector: {}
          podSelector:
            matchExpressions:
              - key: app.kubernetes.io/name
                operator: In
                values: [prometheus, prometheus-agent]
