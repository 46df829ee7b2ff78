# ../triton, with replicas that share downloads through a ReadWriteMany volume.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: models
resources:
  - ../triton
  - claim.yaml
components:
  - mount
