# Helm values for the seldon-core-operator chart: every SeldonDeployment then uses this image.
storageInitializer:
  image: registry.example/storage-initializer:0.3.0
predictiveUnit:
  # Each key of this Secret, in the model's namespace, becomes a variable of the init container.
  defaultEnvSecretRefName: model-store
