apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: piton-prefill
spec:
  serviceName: piton-prefill
  replicas: 2
  # The pods start together. An update still replaces one at a time.
  podManagementPolicy: Parallel
  minReadySeconds: 10
  selector:
    matchLabels: {app.kubernetes.io/name: piton-prefill}
  template:
    metadata:
      labels: {app.kubernetes.io/name: piton-prefill}
    spec:
      # The preStop hook, --shutdown-timeout, and 20 s to exit.
      terminationGracePeriodSeconds: 85
      # Kubernetes would set variables such as VLLM_PORT after the Services' names.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: piton
          args:
            - vllm
            - serve
            - $(MODEL)
            - --shutdown-timeout=60
            - --kv-transfer-config
            - >-
              {"kv_connector": "PitonConnector", "kv_role": "kv_producer",
              "kv_connector_extra_config": {"host": "0.0.0.0"}}
          envFrom:
            - configMapRef: {name: piton-disaggregated}
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: piton, key: hf-token, optional: true}
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: piton, key: api-key, optional: true}
            - name: PITON_TRANSFER_TOKEN
              valueFrom:
                secretKeyRef: {name: piton, key: transfer-token}
            - name: VLLM_HOST_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: http, containerPort: 8000}
            - {name: kv-transfer, containerPort: 14579}
          # Piton sizes its threads and its KV cache by the limits.
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {cpu: "4", memory: 8Gi}
          # 30 minutes, since the first start downloads the model.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          # 5 minutes. A server whose engine is dead or stays frozen exits by itself.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 30
          # The pod leaves its Service before it starts to refuse requests.
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /var/lib/piton}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
  # The downloaded model and its packed weights outlive the pod.
  volumeClaimTemplates:
    - metadata:
        name: home
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: piton-prefill
spec:
  # Headless, so that the name resolves to every ready pod.
  clusterIP: None
  selector: {app.kubernetes.io/name: piton-prefill}
  ports: [{name: http, port: 8000, targetPort: http}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: piton-prefill
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: piton-prefill}
