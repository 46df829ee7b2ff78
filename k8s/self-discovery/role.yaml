# A Role cannot be limited to the caller's own pod. This one shows the spec of any pod in the namespace
# whose name is known, and the model server holds the same token as the init container.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: storage-initializer
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: storage-initializer
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: storage-initializer}
# The service accounts that your models run as. Their pods must mount the token.
subjects:
  - {kind: ServiceAccount, name: default}
  - {kind: ServiceAccount, name: model-store}
