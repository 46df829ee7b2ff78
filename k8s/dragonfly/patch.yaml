apiVersion: apps/v1
kind: Deployment
metadata:
  name: triton
spec:
  template:
    spec:
      initContainers:
        - name: storage-initializer
          env:
            - name: NODE_IP
              valueFrom:
                fieldRef: {fieldPath: status.hostIP}
            - {name: HTTP_PROXY, value: "http://$(NODE_IP):4001"}
