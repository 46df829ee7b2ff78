# values.yaml and injected.yaml, beside this file, are for namespaces that do not enforce `restricted`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: models
resources:
  - seldon-deployment.yaml
