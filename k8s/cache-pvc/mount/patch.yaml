apiVersion: apps/v1
kind: Deployment
metadata:
  name: triton
spec:
  replicas: 3
  template:
    spec:
      initContainers:
        - name: storage-initializer
          env:
            - {name: STORAGE_CACHE, value: /mnt/cache}
            - {name: STORAGE_CACHE_SIZE, value: 90Gi}
          # Only here: the server, which runs a model's code, cannot reach other models in the cache.
          volumeMounts:
            - {name: cache, mountPath: /mnt/cache}
      volumes:
        - name: cache
          persistentVolumeClaim: {claimName: model-cache}
