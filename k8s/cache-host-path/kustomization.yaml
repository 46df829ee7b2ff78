# ../cache-pvc, with a cache on each node's own disk in place of its shared volume.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../triton
  - ../node-cache
components:
  - ../cache-pvc/mount
