apiVersion: v1
kind: Service
metadata:
  name: everytoken
spec:
  selector:
    app.kubernetes.io/name: everytoken
  ports:
    - name: http
      port: 8000
      targetPort: http
---
# A name for each pod, ready or not: everytoken-0.everytoken-pods, and so on.
apiVersion: v1
kind: Service
metadata:
  name: everytoken-pods
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: everytoken
  ports:
    - name: http
      port: 8000
      targetPort: http
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: everytoken
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: everytoken
