# Triton serves only the newest version of each model unless config.pbtxt says otherwise.
# STORAGE_VERSION_POLICY sets that in the downloaded copy.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../seldon
patches:
  - target: {kind: SeldonDeployment}
    patch: |-
      - {op: replace, path: /metadata/name, value: versions}
      - op: replace
        path: /spec/predictors/0/graph
        value: {name: classifier, implementation: TRITON_SERVER, modelUri: "s3://minio-seldon/models"}
      - op: replace
        path: /spec/predictors/0/componentSpecs/0/spec/initContainers/0/args/0
        value: s3://minio-seldon/models
      - op: replace
        path: /spec/predictors/0/componentSpecs/0/spec/initContainers/0/env
        value:
          - {name: STORAGE_SERVER, value: triton}
          - {name: STORAGE_VERSION_POLICY, value: all}
