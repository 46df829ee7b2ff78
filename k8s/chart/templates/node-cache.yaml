{{- $cache := .Values.nodeCache }}
{{- range $cache.namespaces }}
# `restricted` refuses a hostPath in a pod, but allows a claim on one. With no nodeAffinity, each pod gets
# the directory on its own node. Helm keeps both objects, since running pods still use them.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: storage-initializer-cache-{{ . }}
  labels: {{- include "storage-initializer.labels" $ | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteMany]
  # Nothing enforces this. The option cache-size is the limit.
  capacity: {storage: 100Gi}
  claimRef: {namespace: {{ quote . }}, name: storage-initializer-cache}
  hostPath: {path: {{ printf "%s/%s" $cache.path . | quote }}, type: DirectoryOrCreate}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: storage-initializer-cache
  namespace: {{ quote . }}
  labels: {{- include "storage-initializer.labels" $ | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteMany]
  storageClassName: ""
  volumeName: storage-initializer-cache-{{ . }}
  resources:
    requests: {storage: 100Gi}
---
{{- end }}
{{- if $cache.namespaces }}
# The kubelet creates a hostPath for root alone, and ignores fsGroup there. This opens each namespace's
# directory to the UIDs of its pods. Root owns the directories, so it needs no capability.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: storage-initializer-cache
  namespace: {{ quote $cache.setupNamespace }}
  labels: {{- include "storage-initializer.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: storage-initializer-cache}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 100%}
  template:
    metadata:
      labels: {app.kubernetes.io/name: storage-initializer-cache}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      nodeSelector: {kubernetes.io/os: linux}
      # GPU nodes are usually tainted.
      tolerations:
        - operator: Exists
      terminationGracePeriodSeconds: 1
      containers:
        - name: prepare
          image: {{ include "storage-initializer.image" . | toJson }}
          command: [sh, -c, 'chmod 0777 "$@" && exec sleep infinity', prepare]
          args:
            {{- range $cache.namespaces }}
            - /mnt/cache/{{ . }}
            {{- end }}
          resources:
            requests: {cpu: 1m, memory: 8Mi}
            limits: {memory: 32Mi}
          securityContext:
            runAsUser: 0
            {{- include "storage-initializer.containerSecurity" . | nindent 12 }}
          volumeMounts:
            {{- range $index, $namespace := $cache.namespaces }}
            - {name: cache-{{ $index }}, mountPath: /mnt/cache/{{ $namespace }}}
            {{- end }}
      volumes:
        {{- range $index, $namespace := $cache.namespaces }}
        - name: cache-{{ $index }}
          hostPath: {path: {{ printf "%s/%s" $cache.path $namespace | quote }}, type: DirectoryOrCreate}
        {{- end }}
{{- end }}
