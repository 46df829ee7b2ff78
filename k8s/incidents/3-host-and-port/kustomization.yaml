# Triton's own S3 client can list a repository behind a proxy as empty.
# Here the same host:port URIs are downloaded first, and Triton reads local directories.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../triton
patches:
  - target: {kind: Deployment}
    patch: |-
      - op: replace
        path: /spec/template/spec/initContainers/0/args
        value:
          - s3://minio.models.svc:9000/testbucket
          - /mnt/models/vision
          - s3://minio.models.svc:9000/models/triton
          - /mnt/models/shared
      - op: replace
        path: /spec/template/spec/containers/0/args
        value:
          - tritonserver
          - --model-repository=/mnt/models/vision
          - --model-repository=/mnt/models/shared
