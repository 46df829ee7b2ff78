apiVersion: v1
kind: ServiceAccount
metadata:
  name: storage-initializer
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "storage-initializer.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: storage-initializer
  labels: {{- include "storage-initializer.labels" . | nindent 4 }}
rules:
  # A namespace's annotations are defaults for its models.
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
  # The webhook keeps its own caBundle.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [storage-initializer]
    verbs: [get, watch, patch]
  # It removes the policy that earlier releases installed, which would change the same pods.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingadmissionpolicies, mutatingadmissionpolicybindings]
    resourceNames: [storage-initializer]
    verbs: [delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: storage-initializer
  labels: {{- include "storage-initializer.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: storage-initializer}
subjects:
  - {kind: ServiceAccount, name: storage-initializer, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: storage-initializer
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "storage-initializer.labels" . | nindent 4 }}
rules:
  # The certificate. RBAC cannot limit `create` to a name.
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [storage-initializer-tls], verbs: [get, watch, update]}
  # A mistake in the settings is reported on the webhook's pod.
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: storage-initializer
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "storage-initializer.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: storage-initializer}
subjects:
  - {kind: ServiceAccount, name: storage-initializer, namespace: {{ .Release.Namespace | quote }}}
