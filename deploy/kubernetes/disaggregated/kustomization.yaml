# Two prefill and two decode servers behind two proxies. docs/guides/deployment.md describes them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [prefill.yaml, decode.yaml, proxy.yaml, network-policy.yaml]
images:
  # Where you have pushed the image.
  - {name: piton, newName: registry.example.com/piton, newTag: 0.1.0}
configMapGenerator:
  - name: piton-disaggregated
    literals:
      - MODEL=HuggingFaceTB/SmolLM2-360M-Instruct
