# ../cache-pvc, with a cache on each node's own disk.
# `restricted` refuses a hostPath in a pod, but allows a claim on one that an administrator made.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../cache-pvc
  - volume.yaml
patches:
  - target: {kind: PersistentVolumeClaim}
    patch: |-
      - {op: add, path: /spec/storageClassName, value: ""}
      - {op: add, path: /spec/volumeName, value: model-cache}
