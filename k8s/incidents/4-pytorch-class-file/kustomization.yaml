# KFServing's PyTorch server dies with "Empty module name" unless one well-named .py file lies by model.pt.
# The init container's log names the fault. To make it fatal, use an image from ../../kfserving/Dockerfile.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: models
resources:
  - inference-service.yaml
