# For the MinIO in ../minio. Put your own store's address and keys here.
apiVersion: v1
kind: Secret
metadata:
  name: model-store
  # KServe and KFServing pass on the two keys, and take the address from these annotations.
  annotations:
    serving.kserve.io/s3-endpoint: minio.models.svc:9000
    serving.kserve.io/s3-usehttps: "0"
    serving.kubeflow.org/s3-endpoint: minio.models.svc:9000
    serving.kubeflow.org/s3-usehttps: "0"
stringData:
  AWS_ACCESS_KEY_ID: example-user
  AWS_SECRET_ACCESS_KEY: example-password
  # For Seldon and plain Deployments, which pass on the whole Secret.
  AWS_ENDPOINT_URL: http://minio.models.svc:9000
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: model-store
secrets:
  - name: model-store
automountServiceAccountToken: false
