{{- if .Values.registries }}
# Makes KServe accept the names of models in MLflow and the Kubeflow Model Registry.
apiVersion: serving.kserve.io/v1alpha1
kind: ClusterStorageContainer
metadata:
  name: model-registries
spec:
  workloadType: initContainer
  supportsMultiModelDownload: true
  supportedUriFormats:
    - prefix: models:/
    - prefix: runs:/
    - prefix: mlflow-artifacts:/
    - prefix: mlflow://
    - prefix: model-registry://
  # With no image here, KServe uses its stock one, which the webhook replaces.
  container:
    name: storage-initializer
    # MLFLOW_TRACKING_URI, MODEL_REGISTRY_BASE_URL and their credentials, from the model's namespace.
    envFrom:
      - secretRef: {name: model-registry, optional: true}
{{- end }}
