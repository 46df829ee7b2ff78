apiVersion: apps/v1
kind: Deployment
metadata:
  name: triton
spec:
  template:
    metadata:
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8081"}
    spec:
      initContainers:
        - name: storage-initializer
          # This makes it a sidecar: it starts before Triton, and stops after it.
          restartPolicy: Always
          args:
            - watch
            - s3://models/triton
            - /mnt/models
            - --interval=30
            - --notify=http://127.0.0.1:8000
            - --listen=:8081
          ports:
            - {name: watch, containerPort: 8081}
          # Triton starts once the first version is on disk. This allows an hour for that download.
          startupProbe:
            httpGet: {path: /ready, port: watch}
            periodSeconds: 2
            failureThreshold: 1800
          # The volume is mounted one level up, so that one rename can exchange the whole repository.
          volumeMounts:
            - {$patch: delete, mountPath: /mnt/models}
            - {name: models, mountPath: /mnt}
      containers:
        - name: triton
          args: [tritonserver, --model-repository=/mnt/models, --model-control-mode=explicit, --load-model=*]
          volumeMounts:
            - {$patch: delete, mountPath: /mnt/models}
            - {name: models, mountPath: /mnt, readOnly: true}
