# Skips the files that a discovered server will not open. An annotation can turn it off again.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: MutatingAdmissionPolicy}
    patch: |-
      - op: add
        path: /spec/mutations/-
        value:
          patchType: JSONPatch
          jsonPatch:
            expression: |-
              variables.targets.map(target, !target.own.env.exists(variable, variable.name == "STORAGE_ONLY_NEEDED"),
                JSONPatch{op: "add", path: target.path + "/env/-", value: {"name": "STORAGE_ONLY_NEEDED", "value": "true"}})
