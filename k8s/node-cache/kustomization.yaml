# A claim that gives each pod a directory on its own node, as the chart's nodeCache does. To have the webhook
# mount it: kubectl label namespace models storage-initializer/cache-claim=model-cache
# `restricted` refuses a hostPath in a pod, but allows a claim on one that an administrator made.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - volume.yaml
  - daemon-set.yaml
