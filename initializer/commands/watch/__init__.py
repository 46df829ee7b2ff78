"""`watch`: a sidecar that keeps DEST current, by repeating the ordinary run whenever the source changes."""
