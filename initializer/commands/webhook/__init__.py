"""The admission webhook's server. What it decides for a pod is in `initializer.admission`.

`server` starts the parts and stops them. `reviews` answers the API server, with the settings that `mounts`
keeps current and the namespace that `namespaces` reads. `rotation` shares a certificate between replicas.
"""
