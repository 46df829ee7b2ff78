# The whole installation, for Kubernetes 1.34 and 1.35 with the MutatingAdmissionPolicy feature gate on.
# From 1.36, apply ../auto-1.36 instead. Name your image in settings.yaml.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - settings.yaml
  - policy.yaml
# components:
#   - ../components/node-cache
#   - ../components/only-needed
#   - ../components/registries
#   - ../components/server-limits
replacements:
  - source: {name: settings, fieldPath: data.image}
    targets:
      - select: {kind: MutatingAdmissionPolicy}
        fieldPaths: ["spec.variables.[name=^image$].expression"]
        options: {delimiter: "'''", index: 1}
  - source: {name: settings, fieldPath: data.replaces}
    targets:
      - select: {kind: MutatingAdmissionPolicy}
        fieldPaths: ["spec.variables.[name=^replaces$].expression"]
        options: {delimiter: "'''", index: 1}
  - source: {name: settings, fieldPath: data.options}
    targets:
      - select: {kind: MutatingAdmissionPolicy}
        fieldPaths: ["spec.variables.[name=^options$].expression"]
        options: {delimiter: "'''", index: 1}
  - source: {name: settings, fieldPath: data.image-table}
    targets:
      - select: {kind: MutatingAdmissionPolicy}
        fieldPaths: ["spec.variables.[name=^imageTable$].expression"]
        options: {delimiter: "'''", index: 1}
  - source: {name: settings, fieldPath: data.allow-sources}
    targets:
      - select: {kind: MutatingAdmissionPolicy}
        fieldPaths: ["spec.variables.[name=^allowSources$].expression"]
        options: {delimiter: "'''", index: 1}
  - source: {name: settings, fieldPath: data.pickles}
    targets:
      - select: {kind: MutatingAdmissionPolicy}
        fieldPaths: ["spec.variables.[name=^pickles$].expression"]
        options: {delimiter: "'''", index: 1}
  - source: {name: settings, fieldPath: data.pickle-imports}
    targets:
      - select: {kind: MutatingAdmissionPolicy}
        fieldPaths: ["spec.variables.[name=^pickleImports$].expression"]
        options: {delimiter: "'''", index: 1}
