"""Counts every failure, and logs each once for as long as it lasts."""

import contextlib
from collections.abc import Iterator

from initializer.commands.watch.status import Status
from initializer.core.errors import InitializerError
from initializer.core.log import log


class Failures:
    def __init__(self, status: Status) -> None:
        self._status = status
        # By step, the exit code and the version of the failure that was logged last.
        self._logged: dict[str, tuple[int, str | None]] = {}

    def add(self, step: str, error: InitializerError, version: str | None = None, prefix: str = "") -> None:
        self._status.failed(error.exit_code)
        if self._logged.get(step) != (error.exit_code, version):
            self._logged[step] = (error.exit_code, version)
            details = {"exit_code": error.exit_code, "cause": error.cause, "fix": error.fix}
            log.error("%s%s", prefix, error, extra=details)

    def clear(self, step: str) -> None:
        self._logged.pop(step, None)

    @contextlib.contextmanager
    def catching(self, step: str) -> Iterator[None]:
        try:
            yield
        except InitializerError as error:
            self.add(step, error)
        else:
            self.clear(step)
