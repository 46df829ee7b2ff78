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
    # Also Azure Blob, Azure Files and git.
    - prefix: https://
    - prefix: http://
  container:
    name: storage-initializer
    image: registry.example/storage-initializer:0.1.0
    # Each option comes from an annotation of the model or its runtime; an absent one leaves it unset.
    # For one value across the cluster, replace `valueFrom` with `value`.
    env:
      - name: STORAGE_SERVER
        valueFrom:
          fieldRef:
            fieldPath: metadata.annotations['storage-initializer/server']
      - name: STORAGE_RUNTIME
        valueFrom:
          fieldRef:
            fieldPath: metadata.annotations['storage-initializer/runtime']
      - name: STORAGE_MODEL_NAME
        valueFrom:
          fieldRef:
            fieldPath: metadata.annotations['storage-initializer/model-name']
      - name: STORAGE_VERSION_POLICY
        valueFrom:
          fieldRef:
            fieldPath: metadata.annotations['storage-initializer/version-policy']
      - name: STORAGE_LOCK
        valueFrom:
          fieldRef:
            fieldPath: metadata.annotations['storage-initializer/lock']
      - name: STORAGE_EXPECT_DIGEST
        valueFrom:
          fieldRef:
            fieldPath: metadata.annotations['storage-initializer/expect-digest']
      - name: STORAGE_WAIT
        valueFrom:
          fieldRef:
            fieldPath: metadata.annotations['storage-initializer/wait']
      - name: STORAGE_WAIT_MARKER
        valueFrom:
          fieldRef:
            fieldPath: metadata.annotations['storage-initializer/wait-marker']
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
