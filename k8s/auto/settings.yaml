# Everything that an installation sets. Every value is text, so write a list or a map after `|`.
apiVersion: v1
kind: ConfigMap
metadata:
  name: settings
data:
  image: registry.example/storage-initializer:0.3.0
  # Secrets that the models' pods need to pull it. Each must exist in every namespace with models.
  image-pull-secrets: ""

  # Defaults that a namespace or a model can override: one name=value on each line, as in enforce=false.
  options: ""
  # A regular expression for the images of more initializers to replace, such as a fork of KServe's.
  replaces: ""
  # More entries for the table of server images, in TOML.
  image-table: ""
  # Give each download its server's CPU and memory.
  server-limits: "false"

  # The gate, which no annotation or Secret can loosen. While it is set, a model cannot opt out.
  allow-sources: ""
  pickles: allow
  pickle-imports: ""
  signature-key: ""
  signature-ca: ""
