# Makes every InferenceService in the cluster use this image.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - storage-container.yaml
