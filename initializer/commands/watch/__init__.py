"""The `watch` sidecar, which keeps DEST and the server's loaded model in step with the source.

`loop` runs the rounds. In each, `updater` polls the source, `destination` changes DEST, `notifier` calls the
server, and `status` reports the result. `state` is what a restart needs to carry on.
"""
