# Clients must come through the proxy, which holds back the servers' administrative routes.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: piton-servers
spec:
  podSelector:
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [piton-prefill, piton-decode]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: piton-proxy}
        # Prometheus, for /metrics.
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: http}]
    # Each prefill rank has a port of its own for KV transfer.
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: piton-decode}
