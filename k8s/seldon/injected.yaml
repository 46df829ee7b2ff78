# One deployment's image and options, with the init container left to Seldon. Seldon gives that
# container no securityContext, so this passes `baseline`; seldon-deployment.yaml passes `restricted`.
apiVersion: v1
kind: Secret
metadata:
  name: iris-initializer
stringData:
  STORAGE_SERVER: mlserver
  AWS_ENDPOINT_URL: http://minio.models.svc:9000
  AWS_ACCESS_KEY_ID: example-user
  AWS_SECRET_ACCESS_KEY: example-password
---
apiVersion: machinelearning.seldon.io/v1
kind: SeldonDeployment
metadata:
  name: iris
spec:
  protocol: v2
  predictors:
    - name: default
      graph:
        name: classifier
        implementation: SKLEARN_SERVER
        modelUri: s3://models/iris
        storageInitializerImage: registry.example/storage-initializer:0.3.0
        envSecretRefName: iris-initializer
