# The jobs run in KServe's localModel.jobNamespace, so the credentials must be there.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kserve-localmodel-jobs
resources:
  - ../../credentials
