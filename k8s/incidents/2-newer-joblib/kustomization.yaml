# joblib.load fails with KeyError on a file from a newer joblib than the server's.
# With the server's libraries named, the init container fails first and gives both versions. Needs the webhook.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: models
resources:
  - inference-service.yaml
