# No controller: a Deployment with the init container written out.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: models
resources:
  - triton.yaml
