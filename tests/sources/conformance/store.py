"""What the conformance suite needs from a kind of source.

To add one, write `stores/NAME.py` with a subclass of `Store`; `stores/s3.py` is a short example. The suite
finds it, and generates each case whose `needs` its capabilities meet. Run one with `-k NAME`.
A store is made anew for each test. Put its server in a session fixture, in a module of `tests/fixtures/`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from enum import Flag, auto
from typing import ClassVar

import pytest

from tests.support.proxy import FaultProxy, Reply, Request


class Can(Flag):
    # A URI names many files. Without it, `put` is given one file and `uri` names that.
    TREES = auto()
    # `file_uri` names one file of a tree.
    SINGLE_FILES = auto()
    # A sole archive is unpacked.
    ARCHIVES = auto()
    # A change to the model is noticed, and a rerun without one fetches no model bytes.
    VERSIONS = auto()
    # Each file is a download of its own, so an update fetches only those that changed.
    FILE_VERSIONS = auto()
    # The store offers a checksum, so a flipped bit is caught.
    CHECKSUMS = auto()
    # A download can go on from an offset, after a cut or a kill.
    RANGES = auto()
    # It is reached through `self.proxy`.
    NETWORK = auto()
    # It still works when `self.endpoint` is changed to `self.proxy.tls_url`.
    TLS = auto()


def needs(capabilities: Can) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def mark(case: Callable[..., None]) -> Callable[..., None]:
        case.needs = capabilities
        return case

    return mark


class Store(ABC):
    can: ClassVar[Can]
    # For every case of this store, such as `pytest.mark.servers`.
    marks: ClassVar[tuple[pytest.MarkDecorator, ...]] = ()
    # Text that must never be in the output or the manifest.
    secrets: tuple[str, ...] = ()

    proxy: FaultProxy
    # Where the command is to find the store. `uri` and `env` read it on each call.
    endpoint: str

    def __init__(self, request: pytest.FixtureRequest) -> None:
        """Take servers from `request.getfixturevalue`, then call `stand_before`."""
        self._request = request

    def stand_before(self, upstream: str | Callable[[Request], Reply]) -> None:
        self.proxy = FaultProxy(upstream)
        self.endpoint = self.proxy.url
        self._request.addfinalizer(self.proxy.close)

    @abstractmethod
    def put(self, files: Mapping[str, bytes]) -> None:
        """Make the model exactly these files, not through the proxy. Leave unchanged files untouched."""

    @abstractmethod
    def uri(self) -> str:
        """The model, at whatever `put` stored last."""

    @abstractmethod
    def missing_uri(self) -> str:
        """Like `uri`, but naming nothing. It holds the word "absent"."""

    def file_uri(self, path: str) -> str:
        return f"{self.uri()}/{path}"

    def env(self) -> dict[str, str]:
        return {}

    def carries_model_bytes(self, request: Request) -> bool:
        """Whether the reply holds file content, and not a listing, a token or a redirect."""
        raise NotImplementedError

    def fetched(self) -> int:
        """Model bytes sent since `proxy.forget()`."""
        return self.proxy.sent(self.carries_model_bytes)
