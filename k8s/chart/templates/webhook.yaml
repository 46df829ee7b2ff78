{{- define "storage-initializer.webhookEntry" -}}
admissionReviewVersions: [v1]
sideEffects: None
timeoutSeconds: 10
# The webhook writes caBundle, so every render is the same.
clientConfig:
  service:
    name: storage-initializer
    namespace: {{ .Release.Namespace | quote }}
    path: /mutate
    port: 443
rules: {{- include "storage-initializer.podCreation" . | nindent 2 }}
namespaceSelector:
  matchExpressions:
    - {key: storage-initializer/enabled, operator: NotIn, values: ["false"]}
matchConditions:
  - name: serves-a-model
    expression: {{ include "storage-initializer.cel.servesModel" . | toYaml | indent 4 | trim }}
{{- end }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: storage-initializer
  labels: {{- include "storage-initializer.labels" . | nindent 4 }}
  annotations:
    # AKS would otherwise edit the selectors, and conflict with the next upgrade.
    admissions.enforcer/disabled: "true"
webhooks:
  # This entry refuses a pod while the webhook is down. It comes first, so that it sees a stamp that the
  # pod's author wrote. It also takes effect at once, and the policy only after a second.
  - name: required.storage-initializer.svc
    failurePolicy: Fail
    reinvocationPolicy: Never
    {{- include "storage-initializer.webhookEntry" . | nindent 4 }}
      - name: needs-the-webhook
        {{- $stamped := include "storage-initializer.cel.isStamped" . }}
        {{- $asks := include "storage-initializer.cel.asks" . }}
        {{- $gated := include "storage-initializer.cel.isGated" . }}
        expression: {{ list $stamped $asks $gated | join "\n|| " | toYaml | indent 8 | trim }}
  - name: optional.storage-initializer.svc
    failurePolicy: Ignore
    # KServe's webhook may add its init container after the first call.
    reinvocationPolicy: IfNeeded
    {{- include "storage-initializer.webhookEntry" . | nindent 4 }}
