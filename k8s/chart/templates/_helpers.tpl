{{/* A cluster has one installation, so no name depends on the release. */}}
{{- define "storage-initializer.labels" -}}
app.kubernetes.io/name: storage-initializer
{{- end }}

{{- define "storage-initializer.image" -}}
{{ required "No image is named. Fix: add --set image=YOUR_IMAGE." .Values.image }}
{{- end }}

{{- define "storage-initializer.containerSecurity" -}}
allowPrivilegeEscalation: false
capabilities:
  drop: [ALL]
readOnlyRootFilesystem: true
seccompProfile:
  type: RuntimeDefault
{{- end }}

{{/* A value as the text of a setting. JSON keeps a list's items apart, and a large number whole. */}}
{{- define "storage-initializer.text" -}}
{{- if kindIs "string" . }}{{ . }}{{ else if or . (not (kindIs "slice" .)) }}{{ toJson . }}{{ end }}
{{- end }}

{{- define "storage-initializer.options" -}}
{{- if kindIs "string" .Values.options }}{{ .Values.options }}{{ else }}
{{- range $name, $value := .Values.options }}{{ $name }}={{ include "storage-initializer.text" $value }}
{{ end }}
{{- end }}
{{- end }}

{{- define "storage-initializer.gate" -}}
{{- $words := list }}
{{- with .Values.gate }}
{{- range compact (list .allowSources .pickles .pickleImports .signatureKey .signatureCA) }}
{{- $words = append $words (include "storage-initializer.text" .) }}
{{- end }}
{{- end }}
{{- join " " $words }}
{{- end }}

{{/*
The gate, and the options since they may hold a pin. The webhook copies this from its settings to each pod
that it admits, which shows that the replica had these rules and not older ones.
*/}}
{{- define "storage-initializer.stamp" -}}
{{ include "storage-initializer.gate" . }} {{ include "storage-initializer.options" . }}
{{- end }}
