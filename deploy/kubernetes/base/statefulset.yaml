# Each pod keeps its own volumes, so a restart loses no traces, and neither downloads the model nor
# tunes kernels again.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: everytoken
spec:
  replicas: 2
  serviceName: everytoken-pods
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: everytoken
  template:
    metadata:
      labels:
        app.kubernetes.io/name: everytoken
    spec:
      # Otherwise the Service sets EVERYTOKEN_PORT=tcp://..., which is also a setting of the proxy.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      # A new volume is root's. This lets the proxy's user write its traces there.
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
      containers:
        # It needs no probe: vLLM exits when its engine dies, and the proxy's readiness follows it.
        - name: engine
          image: everytoken-engine:cpu
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            # On the pod's loopback, since vLLM's control routes take no key.
            - --host=127.0.0.1
            - --port=8001
          env:
            - name: HF_HOME
              value: /root/.cache/huggingface
            - name: TRITON_CACHE_DIR
              value: /root/.cache/triton
            - name: VLLM_NO_USAGE_STATS
              value: "1"
            # The same in both containers, so that the proxy may read the engine's steps.
            - name: EVERYTOKEN_STEPS_KEY
              valueFrom:
                fieldRef:
                  fieldPath: metadata.uid
          envFrom:
            # Both containers read it, since they must agree on EVERYTOKEN_MAX_GAP.
            - configMapRef:
                name: everytoken
                optional: true
            - secretRef:
                name: everytoken-engine
                optional: true
          resources:
            requests:
              cpu: "2"
              memory: 6Gi
          volumeMounts:
            - name: cache
              mountPath: /root/.cache
            - name: shm
              mountPath: /dev/shm
          lifecycle:
            # Both containers are stopped at once, and the engine must outlive the proxy's drain.
            preStop:
              exec:
                command: [sleep, "40"]

        - name: proxy
          image: everytoken-proxy:local
          args: [serve]
          env:
            - name: EVERYTOKEN_UPSTREAM
              value: http://127.0.0.1:8001
            - name: EVERYTOKEN_DRAIN_TIMEOUT
              value: "30"
            - name: EVERYTOKEN_TRACE_DIR
              value: /traces
            - name: EVERYTOKEN_METRICS_HOST
              value: 0.0.0.0
            - name: EVERYTOKEN_METRICS_PORT
              value: "8092"
            # With the traces' 1 GiB, this fits their volume.
            - name: EVERYTOKEN_CAPTURE_MAX_BYTES
              value: "750000000"
            - name: EVERYTOKEN_STEPS_KEY
              valueFrom:
                fieldRef:
                  fieldPath: metadata.uid
            - name: EVERYTOKEN_SLO_TTFT
              value: "5"
            - name: EVERYTOKEN_SLO_TPOT
              value: "0.5"
          envFrom:
            - configMapRef:
                name: everytoken
                optional: true
            - secretRef:
                name: everytoken-proxy
                optional: true
          ports:
            - name: http
              containerPort: 8000
            - name: metrics
              containerPort: 8092
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet:
              path: /livez
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # No CPU limit: throttling would delay tokens, and be measured as the engine's slowness.
          resources:
            requests:
              cpu: 500m
              memory: 256Mi
            limits:
              memory: 2Gi  # `kubectl exec` runs `explain` within it too
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: traces
              mountPath: /traces
            # Without EVERYTOKEN_SECRET, the pod makes its own and keeps it here, apart from traces.
            - name: cache
              mountPath: /state
              subPath: everytoken-proxy
            - name: tmp
              mountPath: /tmp
          lifecycle:
            # Time for the Service to stop sending requests here, before the drain refuses them.
            preStop:
              exec:
                command: [sleep, "5"]
      volumes:
        - name: shm
          emptyDir:
            medium: Memory
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 10Gi
    # The proxy keeps its traces under EVERYTOKEN_TRACE_MAX_BYTES, which is 1 GiB by default.
    - metadata:
        name: traces
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 2Gi
