# A patch: `kubectl apply` would remove the ConfigMap's other keys.
apiVersion: v1
kind: ConfigMap
metadata:
  name: inferenceservice-config
data:
  storageInitializer: |-
    {
      "image": "registry.example/storage-initializer:0.3.0",
      "cpuRequest": "100m",
      "cpuLimit": "1",
      "memoryRequest": "100Mi",
      "memoryLimit": "1Gi"
    }
