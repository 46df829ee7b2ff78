apiVersion: serving.kserve.io/v1alpha1
kind: ClusterStorageContainer
metadata:
  name: local-model-download
spec:
  workloadType: localModelDownloadJob
  supportedUriFormats:
    - prefix: s3://
    - prefix: gs://
    - prefix: hf://
    - prefix: modelscope://
    - prefix: oci://
    - prefix: hdfs://
    - prefix: webhdfs://
    - prefix: file://
    - prefix: models:/
    - prefix: runs:/
    - prefix: mlflow-artifacts:/
    - prefix: mlflow://
    - prefix: model-registry://
    # Also Azure Blob, Azure Files and git.
    - prefix: https://
    - prefix: http://
  container:
    name: storage-initializer
    image: registry.example/storage-initializer:0.3.0
    terminationMessagePolicy: FallbackToLogsOnError
    # MLFLOW_TRACKING_URI, MODEL_REGISTRY_BASE_URL and their credentials, from the pod's namespace.
    envFrom:
      - secretRef: {name: model-registry, optional: true}
    resources:
      requests: {cpu: 100m, memory: 100Mi}
      limits: {cpu: "1", memory: 1Gi}
    # KServe gives the job's pod only an fsGroup, so all that `restricted` asks for is here.
    securityContext:
      allowPrivilegeEscalation: false
      capabilities:
        drop: [ALL]
      readOnlyRootFilesystem: true
      runAsNonRoot: true
      seccompProfile:
        type: RuntimeDefault
