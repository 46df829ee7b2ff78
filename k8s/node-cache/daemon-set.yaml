# The kubelet creates a hostPath for root alone, and ignores fsGroup there. This opens it to the pods' UIDs.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: model-cache
  namespace: kube-system
spec:
  selector:
    matchLabels: {app: model-cache}
  template:
    metadata:
      labels: {app: model-cache}
    spec:
      automountServiceAccountToken: false
      tolerations:
        - operator: Exists
      terminationGracePeriodSeconds: 1
      containers:
        - name: prepare
          image: registry.example/storage-initializer:0.3.0
          command: [sh, -c, chmod 0777 /mnt/cache && exec sleep infinity]
          resources:
            requests: {cpu: 1m, memory: 8Mi}
            limits: {memory: 32Mi}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: cache, mountPath: /mnt/cache}
      volumes:
        - name: cache
          hostPath: {path: /var/cache/storage-initializer, type: DirectoryOrCreate}
