# Shares downloads through the claim that a namespace names in its label storage-initializer/cache-claim.
# Other namespaces are left alone: a pod would wait for ever on a claim that is missing, and `baseline`
# refuses a hostPath. ../../node-cache has a claim that gives each pod a directory on its own node.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: MutatingAdmissionPolicy}
    patch: |-
      - op: add
        path: /spec/variables/-
        value:
          name: cacheClaim
          expression: namespaceObject.metadata.?labels[?"storage-initializer/cache-claim"].orValue("")
      - op: add
        path: /spec/variables/-
        value:
          name: uncached
          expression: |-
            variables.targets.filter(target, variables.cacheClaim != "" && has(target.own.volumeMounts)
              && !target.own.env.exists(variable, variable.name == "STORAGE_CACHE")
              && !target.own.volumeMounts.exists(mount, mount.mountPath == "/var/cache/storage-initializer"))
      # Only the init container gets the mount, so a model's code cannot reach other models in the cache.
      - op: add
        path: /spec/mutations/-
        value:
          patchType: JSONPatch
          jsonPatch:
            expression: |-
              variables.uncached.map(target, JSONPatch{op: "add", path: target.path + "/env/-",
                value: {"name": "STORAGE_CACHE", "value": "/var/cache/storage-initializer"}})
              + variables.uncached.map(target, JSONPatch{op: "add", path: target.path + "/volumeMounts/-",
                value: {"name": "storage-initializer-cache", "mountPath": "/var/cache/storage-initializer"}})
              + (size(variables.uncached) == 0 || object.spec.volumes.exists(volume, volume.name == "storage-initializer-cache")
                ? [] : [JSONPatch{op: "add", path: "/spec/volumes/-", value: {
                  "name": dyn("storage-initializer-cache"),
                  "persistentVolumeClaim": dyn({"claimName": variables.cacheClaim})}}])
