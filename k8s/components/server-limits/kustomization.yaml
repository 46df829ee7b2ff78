# Raises the init container's CPU and memory to its server's, so that a GPU pod does not download on one
# core. A pod reserves the larger of the two anyway. Where the server has no limit, neither has the download.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: MutatingAdmissionPolicy}
    patch: |-
      - op: add
        path: /spec/variables/-
        value:
          name: sizes
          expression: |-
            variables.targets.map(target, ["requests", "limits"].map(kind,
              [target.own, target.servers[0]].map(container, container.?resources[?kind].orValue({}))))
      - op: add
        path: /spec/mutations/-
        value:
          patchType: JSONPatch
          jsonPatch:
            expression: |-
              variables.targets.transformList(index, target, size(variables.sizes[index][0][0]) > 0,
                JSONPatch{op: "add", path: target.path + "/resources/requests",
                  value: variables.sizes[index][0][0].transformMap(name, amount,
                    name in ["cpu", "memory"] && name in variables.sizes[index][0][1]
                      && quantity(variables.sizes[index][0][1][name]).isGreaterThan(quantity(amount))
                    ? variables.sizes[index][0][1][name] : amount)})
              + variables.targets.transformList(index, target, size(variables.sizes[index][1][0]) > 0,
                JSONPatch{op: "add", path: target.path + "/resources/limits",
                  value: variables.sizes[index][1][0].transformMap(name, amount,
                    !(name in ["cpu", "memory"]) || name in variables.sizes[index][1][1],
                    name in ["cpu", "memory"]
                      && quantity(variables.sizes[index][1][1][name]).isGreaterThan(quantity(amount))
                    ? variables.sizes[index][1][1][name] : amount)})
