# Tells ../kserve each model's server, in a cluster that cannot run ../auto.
# List this under `components` beside your KServe installation, or patch a running one:
#   kubectl apply --server-side --field-manager storage-initializer -f k8s/kserve-runtimes/patches.yaml
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: patches.yaml
