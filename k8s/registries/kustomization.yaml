# Makes KServe accept the names of models in MLflow and the Kubeflow Model Registry. For use with ../auto.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - storage-container.yaml
