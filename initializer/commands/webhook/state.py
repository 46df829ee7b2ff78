"""What the server's parts share: its certificate, its settings, its readiness and its metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from initializer import admission
from initializer.commands.webhook.certificate import KeyPair
from initializer.core.errors import InitializerError
from initializer.core.log import log

_PREFIX = "storage_initializer_webhook"
_SECONDS_BUCKETS = (0.0025, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5)
_RESULTS = ("admitted", "refused", "malformed")
_STEPS = ("settings", "certificate", "watch", "old_policy", "event", "namespace", "review")


class WebhookState:
    """The state of one replica. Only the event loop's thread uses it."""

    def __init__(self, key_pair: KeyPair) -> None:
        # What the next connection is served with.
        self.key_pair = key_pair
        # The last settings that had no mistake, if there have been any.
        self.settings: admission.AdmissionSettings | None = None
        # By step, each failure that still lasts.
        self.failures: dict[str, InitializerError] = {}
        self.is_trusted = True
        self.is_draining = False

        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.reviews = Counter(f"{_PREFIX}_reviews", "Reviews answered.", ("result",), registry=registry)
        self.seconds = Histogram(
            f"{_PREFIX}_review_seconds", "Time to answer.", buckets=_SECONDS_BUCKETS, registry=registry
        )
        self._failed = Counter(f"{_PREFIX}_failures", "Steps that failed.", ("step",), registry=registry)
        Gauge(
            f"{_PREFIX}_settings_valid", "Whether the mounted settings are in use.", registry=registry
        ).set_function(lambda: "settings" not in self.failures)
        Gauge(
            f"{_PREFIX}_certificate_expiry_timestamp_seconds",
            "When the certificate in use expires.",
            registry=registry,
        ).set_function(self._expiry)
        # A series must exist at zero for an alert to see its first increase.
        for result in _RESULTS:
            self.reviews.labels(result)
        for step in _STEPS:
            self._failed.labels(step)

    def _expiry(self) -> float:
        return self.key_pair.expires.timestamp()

    @property
    def not_ready(self) -> str | None:
        """Why this replica should get no requests."""
        if self.is_draining:
            return "stopping"
        return None if self.is_trusted else "the API server does not trust the certificate yet"

    def serve_with(self, key_pair: KeyPair) -> None:
        if key_pair != self.key_pair:
            self.key_pair = key_pair
            log.info("serving a certificate that expires on %s", key_pair.expires.date())

    def failed(self, step: str, error: InitializerError) -> None:
        """Count a failure, and log it unless it is the one that the step had last."""
        self._failed.labels(step).inc()
        if str(self.failures.get(step)) != str(error):
            log.error("%s", error, extra={"cause": error.cause, "fix": error.fix})
        self.failures[step] = error

    def succeeded(self, step: str) -> None:
        self.failures.pop(step, None)
