# KServe downloads a model once to each node of a group, with this image as the job.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - storage-container.yaml
  - cache.yaml
  - credentials
