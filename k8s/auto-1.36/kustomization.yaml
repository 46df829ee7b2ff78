# ../auto, with its settings and components, for Kubernetes 1.36 and later. No feature gate is needed.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../auto
patches:
  - target: {group: admissionregistration.k8s.io}
    patch: |-
      - {op: replace, path: /apiVersion, value: admissionregistration.k8s.io/v1}
