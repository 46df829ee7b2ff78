{{- $pullSecrets := list }}
{{- range .Values.imagePullSecrets }}{{ $pullSecrets = append $pullSecrets .name }}{{ end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: settings
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "storage-initializer.labels" . | nindent 4 }}
data:
  image: {{ include "storage-initializer.image" . | toJson }}
  image-pull-secrets: {{ join ", " $pullSecrets | toJson }}
  options: {{ include "storage-initializer.options" . | toJson }}
  replaces: {{ .Values.replaces | default "" | toJson }}
  image-table: {{ .Values.imageTable | default "" | toJson }}
  server-limits: {{ .Values.serverLimits | default false | quote }}
  cache-namespaces: {{ join ", " .Values.nodeCache.namespaces | toJson }}
  {{- with .Values.gate }}
  allow-sources: {{ include "storage-initializer.text" (.allowSources | default "") | toJson }}
  pickles: {{ .pickles | default "allow" | toJson }}
  pickle-imports: {{ include "storage-initializer.text" (.pickleImports | default "") | toJson }}
  signature-key: {{ .signatureKey | default "" | toJson }}
  signature-ca: {{ .signatureCA | default "" | toJson }}
  {{- end }}
  stamp: {{ include "storage-initializer.stamp" . | toJson }}
