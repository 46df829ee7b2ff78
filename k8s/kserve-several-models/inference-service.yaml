apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: chat
  annotations:
    serving.kserve.io/deploymentMode: Standard
spec:
  predictor:
    serviceAccountName: model-store
    securityContext:
      runAsNonRoot: true
      runAsUser: 1000
      seccompProfile:
        type: RuntimeDefault
    storageUris:
      - {uri: "s3://models/chat", mountPath: /mnt/models/base}
      - {uri: "s3://models/chat-adapter", mountPath: /mnt/models/adapter}
    model:
      modelFormat:
        name: huggingface
      args:
        - --model_dir=/mnt/models/base
        - --enable-lora
        - --lora-modules=adapter=/mnt/models/adapter
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
