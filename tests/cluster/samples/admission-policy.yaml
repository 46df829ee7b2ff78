# What `kubectl apply -k k8s/auto` installed before the webhook, for the test of an upgrade. Never edit it.
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicy
metadata:
  name: storage-initializer
spec:
  failurePolicy: Ignore
  matchConditions:
  - expression: |-
      object.metadata.?labels.orValue({}).exists(key, value,
        key in ["serving.kserve.io/inferenceservice", "serving.kubeflow.org/inferenceservice", "seldon-deployment-id"]
        || (key == "app.kubernetes.io/part-of" && value == "llminferenceservice"))
    name: serves-a-model
  matchConstraints:
    namespaceSelector:
      matchExpressions:
      - key: storage-initializer/enabled
        operator: NotIn
        values:
        - "false"
    resourceRules:
    - apiGroups:
      - ""
      apiVersions:
      - v1
      operations:
      - CREATE
      resources:
      - pods
  mutations:
  - jsonPatch:
      expression: |-
        variables.targets.transformList(index, target, JSONPatch{op: "add", path: target.path + "/env",
          value: variables.environments[index].transformList(position, variable,
            variables.names[index].lastIndexOf(string(variable.name)) == position, variable)})
        + variables.targets.map(target, target.isStock,
          JSONPatch{op: "replace", path: target.path + "/image", value: variables.image})
    patchType: JSONPatch
  reinvocationPolicy: IfNeeded
  variables:
  - expression: r'''registry.example/storage-initializer:0.3.0'''
    name: image
  - expression: r'''(^|/)(kserve|kfserving|seldonio)/(rclone-)?storage-initializer(:|@|$)'''
    name: replaces
  - expression: r''''''
    name: options
  - expression: r''''''
    name: imageTable
  - expression: r''''''
    name: allowSources
  - expression: r'''allow'''
    name: pickles
  - expression: r''''''
    name: pickleImports
  - expression: object.metadata.labels
    name: labels
  - expression: object.metadata.?annotations.orValue({})
    name: annotations
  - expression: '''seldon-deployment-id'' in variables.labels'
    name: isSeldon
  - expression: |-
      variables.annotations[?"storage-initializer/enabled"].orValue("").lowerAscii() == "false"
      && variables.allowSources.trim() == "" && variables.pickles.trim() in ["", "allow"]
    name: optsOut
  - expression: |-
      variables.isSeldon ? (
        "seldon.io/model" in variables.labels ? "predictor"
        : "seldon.io/explainer" in variables.labels ? "explainer"
        : "seldon.io/transformer" in variables.labels || "seldon.io/output-transformer" in variables.labels
          ? "transformer" : "predictor")
      : variables.labels[?"app.kubernetes.io/part-of"].orValue("") == "llminferenceservice" ? (
        variables.labels[?"app.kubernetes.io/component"].orValue("").startsWith("llminferenceservice-workload")
          ? "predictor" : "tokenizer")
      : string(variables.labels[?"component"].orValue("predictor"))
    name: role
  - expression: |-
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
    name: targets
  - expression: |-
      variables.role == "predictor" ? []
      : ["server", "server-image", "runtime", "model-name", "model-class", "mlserver-runtime", "version-policy"]
    name: predictorOnly
  - expression: |-
      (variables.options.split("\n").map(line, line.contains("="), line.split("=", 2).map(word, word.trim()))
        + namespaceObject.metadata.?annotations.orValue({}).transformList(key, value,
          key.startsWith("storage-initializer/"), [key.split("/")[1], value])
      ).filter(option, !(option[0] in variables.predictorOnly))
      + (variables.role == "predictor" ? [] : [["server", ""]])
      + (variables.imageTable.trim() == "" ? [] : [["image-table", variables.imageTable]])
    name: defaults
  - expression: |-
      variables.annotations.transformList(key, value,
        key.startsWith("storage-initializer/") && !(key.split("/")[1] in variables.predictorOnly),
        [key.split("/")[1], string(value)])
    name: annotated
  - expression: |-
      variables.targets.map(target, target.servers[0].?env.orValue([]).filter(variable,
        has(variable.value) && (variable.value.contains("/mnt/") || variable.name in [
          "MLSERVER_MODEL_NAME", "MLSERVER_MODEL_IMPLEMENTATION", "MLSERVER_MODEL_URI", "MLSERVER_MODELS_DIR",
          "MODEL_BASE_PATH", "MODEL_NAME", "VLLM_ADDITIONAL_ARGS"])))
    name: passed
  - expression: variables.passed.map(env, env.map(variable, string(variable.name)))
    name: passedNames
  - expression: |-
      variables.targets.map(target, target.own.?volumeMounts.orValue([]).filter(mount,
        !mount.?readOnly.orValue(false)
        && target.servers[0].?volumeMounts.orValue([]).exists(other, other.name == mount.name)))
    name: modelMounts
  - expression: |-
      variables.targets.transformList(index, target,
        variables.modelMounts[index].exists(mount, !target.servers[0].volumeMounts.exists(other,
          other.name == mount.name && other.mountPath == mount.mountPath
          && other.?subPath == mount.?subPath && other.?subPathExpr == mount.?subPathExpr)) ? "remounted"
        : variables.modelMounts[index].exists(mount, object.spec.initContainers.exists(position, later,
          position > target.index && later.?volumeMounts.orValue([]).exists(other, other.name == mount.name)))
          ? "reused" : "")
    name: volumeUse
  - expression: |-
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
    name: layers
  - expression: |-
      variables.targets.transformList(index, target,
        dyn(variables.layers[index][0])
        + target.own.?env.orValue([]).filter(variable,
          !variable.?valueFrom.?fieldRef.?fieldPath.orValue("").startsWith("metadata.annotations['storage-initializer/"))
        + dyn(variables.layers[index][1])
        + dyn([
          {"name": "STORAGE_POLICY_ALLOW_SOURCES", "value": variables.allowSources.trim()},
          {"name": "STORAGE_POLICY_PICKLES", "value": variables.pickles.trim()},
          {"name": "STORAGE_POLICY_PICKLE_IMPORTS", "value": variables.pickleImports.trim()}]))
    name: environments
  - expression: variables.environments.map(env, env.map(variable, string(variable.name)))
    name: names
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: storage-initializer
spec:
  policyName: storage-initializer
