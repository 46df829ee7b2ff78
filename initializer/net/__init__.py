"""HTTP for every source: pooled connections that read into the caller's buffer."""
