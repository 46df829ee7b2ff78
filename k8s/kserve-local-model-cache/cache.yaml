apiVersion: serving.kserve.io/v1alpha1
kind: LocalModelNodeGroup
metadata:
  name: workers
spec:
  storageLimit: 100Gi
  persistentVolumeClaimSpec:
    accessModes: [ReadWriteOnce]
    storageClassName: local-storage
    resources:
      requests: {storage: 100Gi}
  persistentVolumeSpec:
    accessModes: [ReadWriteOnce]
    storageClassName: local-storage
    capacity: {storage: 100Gi}
    # Must be the directory that KServe's node agent mounts.
    local: {path: /models}
    nodeAffinity:
      required:
        nodeSelectorTerms:
          - matchExpressions:
              - {key: kserve/localmodel, operator: In, values: [worker]}
---
apiVersion: serving.kserve.io/v1alpha1
kind: LocalModelCache
metadata:
  name: chat
spec:
  sourceModelUri: s3://models/chat
  modelSize: 10Gi
  nodeGroups: [workers]
  serviceAccountName: model-store
