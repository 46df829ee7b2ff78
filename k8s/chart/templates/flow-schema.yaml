# A burst of pods can take every seat of a priority level while they wait for the webhook. Its lookups of
# their namespaces must not queue behind them.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: storage-initializer
  labels: {{- include "storage-initializer.labels" . | nindent 4 }}
spec:
  priorityLevelConfiguration: {name: exempt}
  matchingPrecedence: 1000
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount: {name: storage-initializer, namespace: {{ .Release.Namespace | quote }}}
      resourceRules:
        - {verbs: [get], apiGroups: [""], resources: [namespaces], namespaces: ["*"], clusterScope: true}
