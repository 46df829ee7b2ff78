# The image of the webhook and of every init container, with a tag or a digest.
image: ""
# As in a pod: [{name: registry}]. Each Secret must exist here and in every namespace with models.
imagePullSecrets: []

# Defaults that a namespace or a model can override, such as {enforce: false, only-needed: true}.
options: {}
# A regular expression for the images of more initializers to replace, such as a fork of KServe's.
replaces: ""
# More entries for the table of server images, in TOML.
imageTable: ""
# Give each download its server's CPU and memory. A pod reserves the larger of the two anyway.
serverLimits: false
# Make KServe accept the names of models in MLflow and the Kubeflow Model Registry.
registries: false

# Rules that no annotation or Secret can loosen. While one is set, a model cannot opt out.
gate:
  # URI prefixes, such as [s3://approved-models/, hf://our-org/].
  allowSources: []
  # allow, known or none.
  pickles: allow
  pickleImports: []
  # Require a signature by this public key, or by a signer under these roots. Both are PEM text.
  signatureKey: ""
  signatureCA: ""

nodeCache:
  # Each of these namespaces, which must exist, gets a cache of its own on every node.
  namespaces: []
  path: /var/cache/storage-initializer
  # Where the DaemonSet that prepares the directories runs. It needs a hostPath, which `baseline` forbids.
  setupNamespace: kube-system

replicas: 2
resources:
  requests: {cpu: 50m, memory: 100Mi}
  limits: {memory: 256Mi}
# For a control plane that cannot reach pods, as on EKS with Calico or Cilium.
hostNetwork: false
# 0 means 10250, which the firewall of a private GKE cluster passes, or 10270 with hostNetwork.
port: 0
# Plain HTTP, for Prometheus and the probes.
metricsPort: 10271
nodeSelector:
  kubernetes.io/os: linux
tolerations: []
affinity: {}
priorityClassName: ""
podLabels: {}
podAnnotations: {}
