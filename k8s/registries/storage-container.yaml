# Made from ../chart by `python -m tests.cluster.generated`. Do not edit it.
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
  container:
    name: storage-initializer
    envFrom:
    - secretRef:
        name: model-registry
        optional: true
