# The namespace and credentials that every example uses.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: models
resources:
  - namespace.yaml
  - ../credentials
