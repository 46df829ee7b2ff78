"""The errors that a run can end with. Each class has its own exit code, which is public."""

from typing import ClassVar

from initializer.core.log import redact


class InitializerError(Exception):
    """A failure with a cause and a fix, both free of secrets and control characters."""

    exit_code: ClassVar[int] = 1

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__()
        self.restate(cause, fix)

    def restate(self, cause: str, fix: str) -> None:
        """Replace the message, for a caller that knows more about the failure."""
        self.cause = redact(cause).rstrip(". ")
        self.fix = redact(fix)
        self.args = (self.cause, self.fix)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle without `__init__`, whose arguments differ between subclasses."""
        return _restore, (type(self), self.args), self.__dict__

    def __str__(self) -> str:
        stop = "" if self.cause.endswith("?") else "."
        return f"{self.cause}{stop} Fix: {self.fix}" if self.fix else self.cause


def _restore(kind: type[InitializerError], arguments: tuple[object, ...]) -> InitializerError:
    return kind.__new__(kind, *arguments)


class BadConfig(InitializerError):
    """An argument, a variable or a URI cannot be used."""

    exit_code = 2


class UnknownSource(BadConfig):
    """No kind of source and no rclone remote has the name that a URI begins with."""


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


class Resized(SourceChanged):
    """An object arrives with another size than was listed, and nothing shows that it was overwritten."""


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


ENCODING_FIX = (
    "If a CDN inflates an object that is stored with Content-Encoding: gzip, "
    "read from the store itself, or upload the object with no encoding."
)


def changed(subject: str) -> SourceChanged:
    """Return the error for an object that was overwritten or deleted during its download."""
    return SourceChanged(f"{subject} changed while it was being read", "let the upload end, and run again.")
