apiVersion: serving.kserve.io/v1alpha1
kind: ClusterStorageContainer
metadata:
  # Replaces KServe's own. Beside it, whichever of the two was listed first would win.
  name: default
spec:
  workloadType: initContainer
  supportsMultiModelDownload: true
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
    # Each option comes from an annotation of the model or its runtime; an absent one leaves it unset.
    # For one value across the cluster, replace `valueFrom` with `value`.
    env:
      - name: STORAGE_SERVER
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/server']"}}
      - name: STORAGE_SERVER_IMAGE
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/server-image']"}}
      - name: STORAGE_RUNTIME
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/runtime']"}}
      - name: STORAGE_MODEL_NAME
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/model-name']"}}
      - name: STORAGE_MODEL_CLASS
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/model-class']"}}
      - name: STORAGE_MLSERVER_RUNTIME
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/mlserver-runtime']"}}
      - name: STORAGE_VERSION_POLICY
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/version-policy']"}}
      - name: STORAGE_ONLY_NEEDED
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/only-needed']"}}
      - name: STORAGE_ENFORCE
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/enforce']"}}
      - name: STORAGE_ALLOW_BROKEN
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/allow-broken']"}}
      - name: STORAGE_ALLOW_PATTERNS
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/allow-patterns']"}}
      - name: STORAGE_IGNORE_PATTERNS
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/ignore-patterns']"}}
      - name: STORAGE_UNPACK
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/unpack']"}}
      - name: STORAGE_COMPAT
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/compat']"}}
      - name: STORAGE_PVC_MOUNT
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/pvc-mount']"}}
      - name: STORAGE_IMAGE_TABLE
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/image-table']"}}
      - name: STORAGE_LOCK
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/lock']"}}
      - name: STORAGE_EXPECT_DIGEST
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/expect-digest']"}}
      - name: STORAGE_SIGNATURE
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/signature']"}}
      - name: STORAGE_SIGNATURE_KEY
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/signature-key']"}}
      - name: STORAGE_SIGNATURE_CA
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/signature-ca']"}}
      - name: STORAGE_MD5
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/md5']"}}
      - name: STORAGE_REQUIRE_CHECKSUM
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/require-checksum']"}}
      - name: STORAGE_ALLOW_SOURCES
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/allow-sources']"}}
      - name: STORAGE_PICKLES
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/pickles']"}}
      - name: STORAGE_PICKLE_IMPORTS
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/pickle-imports']"}}
      - name: STORAGE_WAIT
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/wait']"}}
      - name: STORAGE_WAIT_MARKER
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/wait-marker']"}}
      - name: STORAGE_SETTLE
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/settle']"}}
      - name: STORAGE_CACHE
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/cache']"}}
      - name: STORAGE_CACHE_SIZE
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/cache-size']"}}
      - name: STORAGE_CONNECTIONS
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/connections']"}}
      - name: STORAGE_RETRY_SECONDS
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/retry-seconds']"}}
      - name: STORAGE_MAX_ATTEMPTS
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/max-attempts']"}}
      - name: STORAGE_CONNECT_TIMEOUT
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/connect-timeout']"}}
      - name: STORAGE_READ_TIMEOUT
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/read-timeout']"}}
      - name: STORAGE_MAX_FILES
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/max-files']"}}
      - name: STORAGE_MAX_DEPTH
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/max-depth']"}}
      - name: STORAGE_MAX_UNPACKED_SIZE
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/max-unpacked-size']"}}
      - name: STORAGE_LOG_FORMAT
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/log-format']"}}
      - name: STORAGE_LOG_LEVEL
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/log-level']"}}
      - name: STORAGE_TERMINATION_LOG
        valueFrom: {fieldRef: {fieldPath: "metadata.annotations['storage-initializer/termination-log']"}}
      # For discovery, when a runtime's annotation names the server's image. See ../kserve-runtimes.
      - name: STORAGE_SERVER_ROLE
        valueFrom: {fieldRef: {fieldPath: "metadata.labels['component']"}}
      - name: STORAGE_SERVER_SERVICE
        valueFrom: {fieldRef: {fieldPath: "metadata.labels['serving.kserve.io/inferenceservice']"}}
    # MLFLOW_TRACKING_URI, MODEL_REGISTRY_BASE_URL and their credentials, from the pod's namespace.
    envFrom:
      - secretRef: {name: model-registry, optional: true}
    resources:
      requests: {cpu: 100m, memory: 100Mi}
      limits: {cpu: "1", memory: 1Gi}
    securityContext:
      allowPrivilegeEscalation: false
      capabilities:
        drop: [ALL]
      readOnlyRootFilesystem: true
      runAsNonRoot: true
      seccompProfile:
        type: RuntimeDefault
