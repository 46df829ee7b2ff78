{{- /* On the host's network, 10250 is the kubelet's. */}}
{{- $port := .Values.port | default (ternary 10270 10250 (eq .Values.hostNetwork true)) | int }}
{{- $metricsPort := int .Values.metricsPort }}
{{- $labels := include "storage-initializer.labels" . | fromYaml }}
{{- $checksum := include (print .Template.BasePath "/settings.yaml") . | sha256sum }}
{{- $annotations := dict "checksum/settings" $checksum "prometheus.io/scrape" "true" "prometheus.io/port" (toString $metricsPort) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: storage-initializer
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  replicas: {{ int .Values.replicas }}
  selector:
    matchLabels: {{- toYaml $labels | nindent 6 }}
  # A replica that cannot start, as after a mistake in the settings, leaves the old ones serving.
  # On the host's network a new replica may need the ports of an old one.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: {{ if .Values.hostNetwork }}1{{ else }}0{{ end }}}
  template:
    metadata:
      labels: {{- merge (dict) $labels (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      annotations: {{- merge (dict) (.Values.podAnnotations | default dict) $annotations | toYaml | nindent 8 }}
    spec:
      serviceAccountName: storage-initializer
      enableServiceLinks: false
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      {{- end }}
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- with get $.Values $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- toYaml $labels | nindent 14 }}
      # No UID is named, so that OpenShift can choose one.
      securityContext:
        runAsNonRoot: true
      containers:
        - name: webhook
          image: {{ include "storage-initializer.image" . | toJson }}
          args: [webhook, --settings, /etc/storage-initializer, --listen, ":{{ $port }}"]
          env:
            - {name: STORAGE_WEBHOOK_NAME, value: storage-initializer}
            - {name: STORAGE_WEBHOOK_METRICS, value: ":{{ $metricsPort }}"}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {apiVersion: v1, fieldPath: metadata.namespace}}
            - name: POD_NAME
              valueFrom: {fieldRef: {apiVersion: v1, fieldPath: metadata.name}}
            - name: POD_UID
              valueFrom: {fieldRef: {apiVersion: v1, fieldPath: metadata.uid}}
          ports:
            - {name: https, containerPort: {{ $port }}}
            - {name: metrics, containerPort: {{ $metricsPort }}}
          startupProbe:
            httpGet: {path: /live, port: metrics}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /ready, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /live, port: metrics}
            timeoutSeconds: 5
          resources: {{ .Values.resources | default dict | toJson }}
          securityContext: {{- include "storage-initializer.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: settings, mountPath: /etc/storage-initializer, readOnly: true}
      volumes:
        - name: settings
          configMap: {name: settings}
---
apiVersion: v1
kind: Service
metadata:
  name: storage-initializer
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector: {{- toYaml $labels | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https}
    - {name: metrics, port: 8080, targetPort: metrics}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: storage-initializer
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- toYaml $labels | nindent 6 }}
