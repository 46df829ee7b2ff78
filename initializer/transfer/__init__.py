"""Downloads objects into the work area: in parallel, verified, resumable, and through the cache."""
