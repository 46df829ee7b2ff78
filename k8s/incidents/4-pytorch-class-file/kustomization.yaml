# KFServing's PyTorch server dies with "Empty module name" unless one well-named .py file lies by model.pt.
# With the webhook installed, the init container fails first and names the fault.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: models
resources:
  - inference-service.yaml
