"""`watch`: a sidecar that keeps the source, DEST and the server in agreement."""
