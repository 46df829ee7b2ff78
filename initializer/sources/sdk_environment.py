"""Shows a run's variables to an SDK that reads only `os.environ`."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping, MutableMapping

# A process that has turned off the search for a metadata service keeps it off, whatever a run is given.
_PROCESS_WIDE = ("AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK")

_lock = threading.RLock()


class _View(MutableMapping[str, str]):
    """The run's variables for the thread that set it up, and the real ones for other threads meanwhile."""

    def __init__(self, variables: dict[str, str]) -> None:
        self._variables = variables
        self._real = os.environ
        self._thread = threading.get_ident()
        self.installed = True

    def _current(self) -> MutableMapping[str, str]:
        return self._real if self.installed and threading.get_ident() != self._thread else self._variables

    def __getitem__(self, name: str) -> str:
        return self._current()[name]

    def __setitem__(self, name: str, value: str) -> None:
        self._current()[name] = value

    def __delitem__(self, name: str) -> None:
        del self._current()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._current())

    def __len__(self) -> int:
        return len(self._current())

    def copy(self) -> dict[str, str]:
        return dict(self)


@contextlib.contextmanager
def sdk_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Make `os.environ` hold `variables` for this thread. An object that keeps it goes on seeing them.

    The process's own environment is not changed: a program that calls the API may depend on it, and
    `setenv` is unsafe beside threads that resolve names.
    """
    with _lock:
        real = os.environ
        view = _View({name: real[name] for name in _PROCESS_WIDE if name in real} | dict(variables))
        os.environ = view  # type: ignore[assignment]  # noqa: B003
        try:
            yield
        finally:
            os.environ = real  # noqa: B003
            view.installed = False
