apiVersion: apps/v1
kind: Deployment
metadata:
  name: piton-proxy
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: piton-proxy}
  template:
    metadata:
      labels: {app.kubernetes.io/name: piton-proxy}
    spec:
      # The preStop hook, --shutdown-timeout, and 10 s to exit.
      terminationGracePeriodSeconds: 75
      # Kubernetes would set variables such as VLLM_PORT after the Services' names.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: proxy
          image: piton
          args:
            - piton
            - proxy
            - --host=0.0.0.0
            - --prefill=dns+http://piton-prefill:8000
            - --decode=dns+http://piton-decode:8000
            - --shutdown-timeout=60
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {cpu: "1", memory: 512Mi}
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 2
            failureThreshold: 30
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          # Not /health, which also fails while no decode server is up.
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          # The pod leaves its Service before it starts to refuse requests.
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: piton-proxy
spec:
  selector: {app.kubernetes.io/name: piton-proxy}
  ports: [{name: http, port: 8000, targetPort: http}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: piton-proxy
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: piton-proxy}
