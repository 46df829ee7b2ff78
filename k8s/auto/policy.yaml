# Swaps the stock initializer for ours, and tells it about its model server. It changes only that init
# container's image and variables. What the facts mean is decided by the initializer, not here.
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicy
metadata:
  name: storage-initializer
spec:
  # If an expression fails, the pod is admitted as its controller wrote it.
  failurePolicy: Ignore
  # KServe's webhook adds the init container after the first pass of every policy.
  reinvocationPolicy: IfNeeded
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    namespaceSelector:
      matchExpressions:
        - {key: storage-initializer/enabled, operator: NotIn, values: ["false"]}
  # Labels only: a policy that does not match on the first pass gets no second one.
  matchConditions:
    - name: serves-a-model
      expression: |-
        object.metadata.?labels.orValue({}).exists(key, value,
          key in ["serving.kserve.io/inferenceservice", "serving.kubeflow.org/inferenceservice", "seldon-deployment-id"]
          || (key == "app.kubernetes.io/part-of" && value == "llminferenceservice"))

  variables:
    # Kustomize fills these from settings.yaml.
    - {name: image, expression: "r''' '''"}
    - {name: replaces, expression: "r''' '''"}
    - {name: options, expression: "r''' '''"}
    - {name: imageTable, expression: "r''' '''"}
    - {name: allowSources, expression: "r''' '''"}
    - {name: pickles, expression: "r''' '''"}
    - {name: pickleImports, expression: "r''' '''"}

    - {name: labels, expression: object.metadata.labels}
    - {name: annotations, expression: "object.metadata.?annotations.orValue({})"}
    - {name: isSeldon, expression: "'seldon-deployment-id' in variables.labels"}
    - name: optsOut
      expression: |-
        variables.annotations[?"storage-initializer/enabled"].orValue("").lowerAscii() == "false"
        && variables.allowSources.trim() == "" && variables.pickles.trim() in ["", "allow"]
    # Seldon also puts the explainer's label on a model's pod that has a sidecar.
    - name: role
      expression: |-
        variables.isSeldon ? (
          "seldon.io/model" in variables.labels ? "predictor"
          : "seldon.io/explainer" in variables.labels ? "explainer"
          : "seldon.io/transformer" in variables.labels || "seldon.io/output-transformer" in variables.labels
            ? "transformer" : "predictor")
        : variables.labels[?"app.kubernetes.io/part-of"].orValue("") == "llminferenceservice" ? (
          variables.labels[?"app.kubernetes.io/component"].orValue("").startsWith("llminferenceservice-workload")
            ? "predictor" : "tokenizer")
        : string(variables.labels[?"component"].orValue("predictor"))

    # Each init container to change, with the container that it serves. Seldon cuts names at 63 characters.
    # A stock image with a command or flags of someone's own is a custom initializer too.
    - name: targets
      expression: |-
        object.spec.?initContainers.orValue([]).transformList(index, own, !variables.optsOut, {
          "path": dyn("/spec/initContainers/" + string(index)),
          "index": dyn(index),
          "own": dyn(own),
          "isStock": dyn(own.image.matches(variables.replaces)
            && own.?command.orValue([]).all(word, word == "/storage-initializer/scripts/initializer-entrypoint")
            && !own.?args.orValue([]).exists(word, word.startsWith("-"))),
          "servers": dyn(object.spec.containers.filter(server, variables.isSeldon
            ? own.name == server.name + "-model-initializer"
              || (size(own.name) >= 62 && (server.name + "-model-initializer").startsWith(own.name))
            : own.name == "storage-initializer"
              && server.name in ["kserve-container", "worker-container", "kfserving-container", "main", "tokenizer"]))
        }).filter(target, size(target.servers) > 0
          && (target.isStock || target.own.image.find("^.*/[^:@]*") == variables.image.find("^.*/[^:@]*")))

    # Options, as [name, value]. KServe copies a service's annotations to its transformer and explainer,
    # and Seldon gives an explainer the default Secret, so those that describe the predictor stop here.
    - name: predictorOnly
      expression: |-
        variables.role == "predictor" ? []
        : ["server", "server-image", "runtime", "model-name", "model-class", "mlserver-runtime", "version-policy"]
    - name: defaults
      expression: |-
        (variables.options.split("\n").map(line, line.contains("="), line.split("=", 2).map(word, word.trim()))
          + namespaceObject.metadata.?annotations.orValue({}).transformList(key, value,
            key.startsWith("storage-initializer/"), [key.split("/")[1], value])
        ).filter(option, !(option[0] in variables.predictorOnly))
        + (variables.role == "predictor" ? [] : [["server", ""]])
        + (variables.imageTable.trim() == "" ? [] : [["image-table", variables.imageTable]])
    - name: annotated
      expression: |-
        variables.annotations.transformList(key, value,
          key.startsWith("storage-initializer/") && !(key.split("/")[1] in variables.predictorOnly),
          [key.split("/")[1], string(value)])

    # The server's variables that decide what it loads. Of the others, which may hold keys, only names are passed.
    - name: passed
      expression: |-
        variables.targets.map(target, target.servers[0].?env.orValue([]).filter(variable,
          has(variable.value) && (variable.value.contains("/mnt/") || variable.name in [
            "MLSERVER_MODEL_NAME", "MLSERVER_MODEL_IMPLEMENTATION", "MLSERVER_MODEL_URI", "MLSERVER_MODELS_DIR",
            "MODEL_BASE_PATH", "MODEL_NAME", "VLLM_ADDITIONAL_ARGS"])))
    - name: passedNames
      expression: variables.passed.map(env, env.map(variable, string(variable.name)))

    # Whether the server sees each target's volume at another path, or a later init container goes on with it.
    - name: modelMounts
      expression: |-
        variables.targets.map(target, target.own.?volumeMounts.orValue([]).filter(mount,
          !mount.?readOnly.orValue(false)
          && target.servers[0].?volumeMounts.orValue([]).exists(other, other.name == mount.name)))
    - name: volumeUse
      expression: |-
        variables.targets.transformList(index, target,
          variables.modelMounts[index].exists(mount, !target.servers[0].volumeMounts.exists(other,
            other.name == mount.name && other.mountPath == mount.mountPath
            && other.?subPath == mount.?subPath && other.?subPathExpr == mount.?subPathExpr)) ? "remounted"
          : variables.modelMounts[index].exists(mount, object.spec.initContainers.exists(position, later,
            position > target.index && later.?volumeMounts.orValue([]).exists(other, other.name == mount.name)))
            ? "reused" : "")

    # For each target, the options that its own variables override, and those that override them.
    # The cut keeps a variable under the kernel's limit for one string.
    - name: layers
      expression: |-
        variables.targets.transformList(index, target, [
          variables.defaults + [
            ["server-image", string(target.servers[0].image)],
            ["server-role", variables.role],
            ["server-service", string(variables.isSeldon ? target.servers[0].name
              : variables.labels[?"serving.kserve.io/inferenceservice"]
                .or(variables.labels[?"serving.kubeflow.org/inferenceservice"]).orValue(""))],
            ["server-initializer", string(target.own.image)],
            ["server-volume", variables.volumeUse[index]]
          ] + [
            ["server-args", (target.servers[0].?command.orValue([]) + target.servers[0].?args.orValue([]))
              .map(word, string(word)).join("\n")],
            ["server-env", variables.passed[index]
              .map(variable, string(variable.name) + "=" + string(variable.value)).join("\n")],
            ["server-withheld-env", ((has(target.servers[0].envFrom) ? ["*"] : [])
              + target.servers[0].?env.orValue([]).map(variable,
                (has(variable.value) || has(variable.valueFrom)) && !(string(variable.name) in variables.passedNames[index]),
                string(variable.name))).join(" ")]
          ].map(fact, [fact[0], size(fact[1]) > 30000 ? fact[1].substring(0, 30000) : fact[1]]),
          variables.annotated + variables.annotations.transformList(key, value,
            key.split("/")[0] in [variables.role + ".storage-initializer", target.servers[0].name + ".storage-initializer"]
              && key.contains("/"),
            [key.split("/")[1], string(value)])
        ].map(options, options
          .filter(option, option[0].matches("^[A-Za-z][A-Za-z0-9_-]*$") && option[0] != "enabled")
          .map(option, {
            "name": "STORAGE_" + option[0].upperAscii().replace("-", "_"),
            "value": option[1].replace("$", "$$")})))
    # The gate comes last, and is set even when empty, because a variable hides a Secret's key of its name.
    # The references to annotations that ../kserve adds are dropped, or their empty values would hide defaults.
    - name: environments
      expression: |-
        variables.targets.transformList(index, target,
          dyn(variables.layers[index][0])
          + target.own.?env.orValue([]).filter(variable,
            !variable.?valueFrom.?fieldRef.?fieldPath.orValue("").startsWith("metadata.annotations['storage-initializer/"))
          + dyn(variables.layers[index][1])
          + dyn([
            {"name": "STORAGE_POLICY_ALLOW_SOURCES", "value": variables.allowSources.trim()},
            {"name": "STORAGE_POLICY_PICKLES", "value": variables.pickles.trim()},
            {"name": "STORAGE_POLICY_PICKLE_IMPORTS", "value": variables.pickleImports.trim()}]))
    - name: names
      expression: variables.environments.map(env, env.map(variable, string(variable.name)))

  mutations:
    # The whole list is replaced, with the last of each name. A merge could give one variable both a
    # value and a valueFrom, and the pod would then be refused.
    - patchType: JSONPatch
      jsonPatch:
        expression: |-
          variables.targets.transformList(index, target, JSONPatch{op: "add", path: target.path + "/env",
            value: variables.environments[index].transformList(position, variable,
              variables.names[index].lastIndexOf(string(variable.name)) == position, variable)})
          + variables.targets.map(target, target.isStock,
            JSONPatch{op: "replace", path: target.path + "/image", value: variables.image})
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: storage-initializer
spec:
  policyName: storage-initializer
