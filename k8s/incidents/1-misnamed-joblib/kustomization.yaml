# MLServer dies with IsADirectoryError when its one file is not called model.joblib.
# The base names the server, so digits.joblib lands under that name.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../seldon
patches:
  - target: {kind: SeldonDeployment}
    patch: |-
      - {op: replace, path: /metadata/name, value: digits}
      - op: replace
        path: /spec/predictors/0/graph/modelUri
        value: s3://models/digits.joblib
      - op: replace
        path: /spec/predictors/0/componentSpecs/0/spec/initContainers/0/args/0
        value: s3://models/digits.joblib
