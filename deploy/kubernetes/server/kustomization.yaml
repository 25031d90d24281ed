# Two whole servers behind one Service. docs/guides/deployment.md describes them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [server.yaml]
images:
  # Where you have pushed the image.
  - {name: piton, newName: registry.example.com/piton, newTag: 0.1.0}
configMapGenerator:
  - name: piton-server
    literals:
      - MODEL=HuggingFaceTB/SmolLM2-360M-Instruct
