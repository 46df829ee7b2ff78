"""One download per node: objects shared between pods through a directory."""
