# Triton, with a native sidecar that keeps its repository current. Needs Kubernetes 1.29 or later.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../triton
patches:
  - path: patch.yaml
