"""The labels, annotations and container names that the webhook shares with the chart and with `status`."""

from initializer.discovery.pod import PREFETCH_CONTAINER, PULL_CONTAINER, VERIFY_CONTAINER, WATCH_CONTAINER

__all__ = [
    "ADMITTED",
    "CACHE_CLAIM",
    "ENABLED",
    "PREFETCH_CONTAINER",
    "PREFIX",
    "PULL_CONTAINER",
    "STATUS",
    "VERIFY_CONTAINER",
    "WATCH_CONTAINER",
]

PREFIX = "storage-initializer"
# "false" opts out, as a pod's annotation or a namespace's label.
ENABLED = f"{PREFIX}/enabled"
# A namespace's label, which names the claim that its pods use as their cache.
CACHE_CLAIM = f"{PREFIX}/cache-claim"
# "WORD: sentence". The word is replaced, configured, added, checked, skipped or pending.
STATUS = f"{PREFIX}/status"
# The settings' stamp, on a pod about which the decision is final. The chart refuses a pinned pod without it.
ADMITTED = f"{PREFIX}/admitted"
