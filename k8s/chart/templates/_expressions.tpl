{{/*
The CEL that the webhook's configuration and the policy share. The API server runs some of it on every pod
of the cluster, so none of it may fail on a missing field.
*/}}

{{/* Text as a CEL string. It is a raw one because k8s/auto fills it in with no escaping. */}}
{{- define "storage-initializer.cel.string" -}}
r'''{{ replace "'''" `''' + "'''" + r'''` . }} '''
{{- end }}

{{/* The options that limit which model may load, and the values that turn them off. */}}
{{- define "storage-initializer.cel.pinNames" -}}
lock|expect.digest|signature|signature.key|signature.ca|allow.sources|pickles|require.checksum
{{- end }}
{{- define "storage-initializer.cel.off" -}}
["", "allow", "false", "f", "no", "n", "off", "0"]
{{- end }}

{{/* Takes an object and a pattern. Whether one of our annotations with such a name is on, for any role. */}}
{{- define "storage-initializer.cel.isAnnotated" -}}
{{ first . }}.metadata.?annotations.orValue({}).exists(key, key.contains("storage-initializer/")
  && key.matches("(?i)(^|[.])storage-initializer/({{ last . }})$")
  && !({{ first . }}.metadata.annotations[key].trim().lowerAscii() in {{ include "storage-initializer.cel.off" . }}))
{{- end }}

{{- define "storage-initializer.cel.namespaceHasPin" -}}
{{ include "storage-initializer.cel.isAnnotated" (list "namespaceObject" (include "storage-initializer.cel.pinNames" .)) }}
{{- end }}

{{/* Whether the pod's annotations ask for what only the webhook can give. */}}
{{- define "storage-initializer.cel.asks" -}}
{{ include "storage-initializer.cel.isAnnotated" (list "object" (print "uri|" (include "storage-initializer.cel.pinNames" .))) }}
{{- end }}

{{- define "storage-initializer.cel.servesModel" -}}
["serving.kserve.io/inferenceservice", "serving.kubeflow.org/inferenceservice", "seldon-deployment-id"]
  .exists(label, label in object.metadata.?labels.orValue({}))
|| object.metadata.?labels[?"app.kubernetes.io/part-of"].orValue("") == "llminferenceservice"
|| {{ include "storage-initializer.cel.isAnnotated" (list "object" (print "uri|watch|" (include "storage-initializer.cel.pinNames" .))) }}
{{- end }}

{{- define "storage-initializer.cel.isStamped" -}}
"storage-initializer/admitted" in object.metadata.?annotations.orValue({})
{{- end }}

{{/*
Whether the settings hold a gate, or a pin for every model. Any text counts, so a mistake is a gate too. The
settings are written into the expression, because an API server stops updating a policy's ConfigMap
parameter once the policy has been uninstalled (kubernetes/kubernetes#130887).
*/}}
{{- define "storage-initializer.cel.isGated" -}}
!({{ include "storage-initializer.cel.string" (include "storage-initializer.gate" .) }}
  .replace("[]", "").trim() in ["", "allow"])
|| {{ include "storage-initializer.cel.string" (include "storage-initializer.options" .) }}
  .matches(r'(?im)^[^#\w]*({{ include "storage-initializer.cel.pinNames" . }})\s*[=:]')
{{- end }}

{{- define "storage-initializer.podCreation" -}}
- {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
{{- end }}
