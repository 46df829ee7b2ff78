apiVersion: v1
kind: PersistentVolume
metadata:
  name: model-cache
spec:
  accessModes: [ReadWriteMany]
  capacity: {storage: 100Gi}
  storageClassName: ""
  claimRef: {namespace: models, name: model-cache}
  # With no nodeAffinity, each pod gets this directory on whichever node it runs.
  hostPath: {path: /var/cache/storage-initializer, type: DirectoryOrCreate}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: model-cache
  namespace: models
spec:
  accessModes: [ReadWriteMany]
  storageClassName: ""
  volumeName: model-cache
  resources:
    requests: {storage: 100Gi}
