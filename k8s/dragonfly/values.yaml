# Helm values for the dragonfly chart.
client:
  config:
    proxy:
      rules:
        # The chart's own rule, for image layers: Helm replaces a list whole.
        - regex: 'blobs/sha256.*'
        # Objects only. A listing must reach the store, which is what checks each pod's credentials.
        - regex: '^http://minio\.models\.svc:9000/[^/?]+/[^?]+(\?versionId=[^&]+)?$'
