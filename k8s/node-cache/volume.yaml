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
  # fsGroup does not apply to it. On each node: install -d -o 1000 -m 0700 /var/cache/storage-initializer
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
