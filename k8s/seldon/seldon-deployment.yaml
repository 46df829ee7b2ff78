apiVersion: machinelearning.seldon.io/v1
kind: SeldonDeployment
metadata:
  name: iris
spec:
  protocol: v2
  predictors:
    - name: default
      annotations:
        # Seldon's executor drops no capabilities, which `restricted` refuses. One model needs none.
        seldon.io/no-engine: "true"
      graph:
        name: classifier
        implementation: SKLEARN_SERVER
        modelUri: s3://models/iris
      componentSpecs:
        - spec:
            securityContext:
              runAsNonRoot: true
              runAsUser: 8888
              seccompProfile:
                type: RuntimeDefault
            initContainers:
              # Seldon injects none if it finds this name, and mounts the volume below in the server.
              - name: classifier-model-initializer
                image: registry.example/storage-initializer:0.3.0
                args: ["s3://models/iris", /mnt/models]
                env:
                  - {name: STORAGE_SERVER, value: mlserver}
                envFrom:
                  - secretRef: {name: model-store}
                resources:
                  requests: {cpu: 100m, memory: 100Mi}
                  limits: {cpu: "1", memory: 1Gi}
                securityContext:
                  allowPrivilegeEscalation: false
                  capabilities:
                    drop: [ALL]
                  readOnlyRootFilesystem: true
                volumeMounts:
                  - {name: classifier-provision-location, mountPath: /mnt/models}
            containers:
              - name: classifier
                securityContext:
                  allowPrivilegeEscalation: false
                  capabilities:
                    drop: [ALL]
            volumes:
              - {name: classifier-provision-location, emptyDir: {}}
