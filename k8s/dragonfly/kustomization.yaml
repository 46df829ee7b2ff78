# ../triton, downloading through the Dragonfly client on its node. Install that with values.yaml.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../triton
patches:
  - path: patch.yaml
