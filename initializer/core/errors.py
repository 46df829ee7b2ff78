"""The errors that a run can end with. Each class has its own exit code, which is public."""

from typing import ClassVar

from initializer.core.log import redact


class InitializerError(Exception):
    """A failure with a cause and a fix, both free of secrets and control characters."""

    exit_code: ClassVar[int] = 1

    def __init__(self, cause: str, fix: str = "") -> None:
        self.cause = redact(cause).rstrip(". ")
        self.fix = redact(fix)
        super().__init__(self.cause, self.fix)

    def __str__(self) -> str:
        return f"{self.cause}. Fix: {self.fix}" if self.fix else self.cause


class BadConfig(InitializerError):
    """An argument, a variable or a URI cannot be used."""

    exit_code = 2


class NotFound(InitializerError):
    """The URI names nothing that can be fetched."""

    exit_code = 3


class Denied(InitializerError):
    """The store refuses our credential, or we refuse its certificate."""

    exit_code = 4


class Unavailable(InitializerError):
    """The store kept failing for the whole retry budget."""

    exit_code = 5


class Corrupt(InitializerError):
    """Bytes do not match their size or checksum, or cannot be unpacked."""

    exit_code = 6


class SourceChanged(InitializerError):
    """The version that was listed is gone. The run lists again, a bounded number of times."""

    exit_code = 7


class UploadInProgress(SourceChanged):
    """The store shows that the model's files are still being written."""


class UnsafeContent(InitializerError):
    """A name or link would leave the destination, two files clash, or a limit is exceeded."""

    exit_code = 8


class BadDestination(InitializerError):
    """The destination cannot be written."""

    exit_code = 9


class NoSpace(InitializerError):
    """The destination's volume is too small."""

    exit_code = 10


class BadLayout(InitializerError):
    """The files are whole, but the server could not load them."""

    exit_code = 11


class Mismatch(InitializerError):
    """The model is not the one that a lock, a digest, a signature or a manifest names."""

    exit_code = 12


class Transient(Unavailable):
    """One attempt failed and another may succeed. No other error is retried."""

    def __init__(self, cause: str, fix: str = "", *, retry_after: float | None = None) -> None:
        super().__init__(cause, fix)
        self.retry_after = retry_after


class RangeIgnored(Unavailable):
    """The server sent a whole file for a range, so that file must be read in one request."""


def changed(subject: str) -> SourceChanged:
    """Return the error for an object that was overwritten or deleted during its download."""
    return SourceChanged(f"{subject} changed while it was being read", "let the upload end, and run again.")
