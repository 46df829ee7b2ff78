apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: iris
  annotations:
    serving.kserve.io/deploymentMode: Standard
    storage-initializer/server: sklearnserver
    # From `pip freeze` in the server's image. These are the versions that KServe 0.20 locks.
    storage-initializer/runtime: scikit-learn==1.5.2,joblib==1.5.3
spec:
  predictor:
    serviceAccountName: model-store
    securityContext:
      runAsNonRoot: true
      runAsUser: 1000
      seccompProfile:
        type: RuntimeDefault
    model:
      modelFormat:
        name: sklearn
      storageUri: s3://models/iris
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
