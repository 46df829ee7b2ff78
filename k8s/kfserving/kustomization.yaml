# List this under `components` beside your KFServing installation, or patch a running one:
#   kubectl -n kfserving-system patch configmap inferenceservice-config --patch-file k8s/kfserving/patch.yaml
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: patch.yaml
    target: {kind: ConfigMap, name: inferenceservice-config}
