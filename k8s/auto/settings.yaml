# Everything that an installation sets. Kustomize copies these into the policy and applies no ConfigMap.
apiVersion: v1
kind: ConfigMap
metadata:
  name: settings
  annotations:
    config.kubernetes.io/local-config: "true"
data:
  image: registry.example/storage-initializer:0.3.0
  # The stock initializers, through any mirror. An init container with another image is left alone.
  replaces: (^|/)(kserve|kfserving|seldonio)/(rclone-)?storage-initializer(:|@|$)

  # Defaults that a namespace or a model can override: one name=value on each line, as in enforce=false.
  options: ""
  # More entries for the table of server images, in TOML.
  image-table: ""

  # The gate, which no annotation or Secret can loosen. While it is set, a model cannot opt out.
  allow-sources: ""
  pickles: allow
  pickle-imports: ""
