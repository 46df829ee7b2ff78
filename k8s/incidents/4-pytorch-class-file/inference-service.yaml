apiVersion: serving.kubeflow.org/v1beta1
kind: InferenceService
metadata:
  name: cifar10
spec:
  predictor:
    serviceAccountName: model-store
    pytorch:
      storageUri: s3://models/cifar10/
      modelClassName: Net
      runtimeVersion: v0.6.1
      # KFServing copies this to the init container.
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
        runAsUser: 1000
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
