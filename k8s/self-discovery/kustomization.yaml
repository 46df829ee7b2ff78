# Lets `--server auto` read its own pod, in a cluster without the webhook. Apply it in each namespace:
#   kubectl apply -k k8s/self-discovery --namespace NAME
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - role.yaml
