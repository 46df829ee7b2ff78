# A store for trying the examples. Its data ends with its pod.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: models
resources:
  - ../namespace
  - minio.yaml
