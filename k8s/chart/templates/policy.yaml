# Refuses a pod whose pin or gate the webhook has not applied. Unlike the webhook's conditions, a policy
# sees the pod's namespace, and sees the pod after every mutation.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: storage-initializer
  labels: {{- include "storage-initializer.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    # The defaults are written out, because Argo CD compares this field whole.
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules: {{- include "storage-initializer.podCreation" . | nindent 6 }}
  matchConditions:
    - name: serves-a-model
      expression: {{ include "storage-initializer.cel.servesModel" . | toYaml | indent 6 | trim }}
  variables:
    - name: optedOut
      expression: namespaceObject.metadata.?labels[?"storage-initializer/enabled"].orValue("") == "false"
    - name: asks
      expression: {{ include "storage-initializer.cel.asks" . | toYaml | indent 6 | trim }}
    - name: namespaceHasPin
      expression: {{ include "storage-initializer.cel.namespaceHasPin" . | toYaml | indent 6 | trim }}
    - name: variableHasPin
      expression: |-
        object.spec.?initContainers.orValue([]).exists(container, container.?env.orValue([]).exists(variable,
          variable.name.matches("(?i)^(VERIFICATION_DIGEST|STORAGE_(POLICY_)?({{ include "storage-initializer.cel.pinNames" . }}))$")
          && (has(variable.valueFrom)
            ? !variable.valueFrom.?fieldRef.?fieldPath.orValue("").startsWith("metadata.annotations['storage-initializer/")
            : !(variable.?value.orValue("").trim().lowerAscii() in {{ include "storage-initializer.cel.off" . }}))))
    - name: gated
      expression: {{ include "storage-initializer.cel.isGated" . | toYaml | indent 6 | trim }}
    - name: stamped
      expression: {{ include "storage-initializer.cel.isStamped" . | toYaml | indent 6 | trim }}
    - name: stamp
      expression: {{ include "storage-initializer.cel.string" (include "storage-initializer.stamp" .) | toYaml | indent 6 | trim }}
  validations:
    - expression: "!(variables.optedOut && variables.asks)"
      reason: Forbidden
      message: >-
        the namespace has the label storage-initializer/enabled=false, so this pod's pin or
        storage-initializer/uri would be ignored. Fix: remove the label or the annotation.
    - expression: |-
        variables.optedOut || variables.stamped
        || !(variables.asks || variables.gated || variables.namespaceHasPin || variables.variableHasPin)
      reason: Forbidden
      message: >-
        this pod has a pin or a gate, and storage-initializer's webhook has not applied it. Fix: see whether
        the webhook is ready, with kubectl get pods -A -l app.kubernetes.io/name=storage-initializer.
    # Words are compared, because CEL changes the line endings in a string.
    - expression: |-
        variables.optedOut || !variables.stamped || !variables.gated
        || object.metadata.annotations["storage-initializer/admitted"].findAll(r'\S+') == variables.stamp.findAll(r'\S+')
      reason: Forbidden
      message: >-
        the gate or the options have changed, and storage-initializer's webhook has not loaded them yet. Fix:
        wait a minute, or look for a mistake in the settings in the webhook's log.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: storage-initializer
  labels: {{- include "storage-initializer.labels" . | nindent 4 }}
spec:
  policyName: storage-initializer
  validationActions: [Deny]
