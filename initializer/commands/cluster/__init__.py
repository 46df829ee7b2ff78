"""Access to the Kubernetes API, for `status` and `webhook`."""
