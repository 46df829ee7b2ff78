# A base model and its adapter, fetched by one init container. Needs the webhook.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: models
resources:
  - inference-service.yaml
