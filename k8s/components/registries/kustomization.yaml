# Makes KServe accept the names of models in MLflow and the Kubeflow Model Registry.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - storage-container.yaml
