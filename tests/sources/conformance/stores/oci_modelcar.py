"""oci:// again, as a modelcar image with the model in one layer."""

from collections.abc import Mapping

from tests.sources.conformance.store import Can
from tests.sources.conformance.stores import oci


class Modelcar(oci.Oci):
    can = Can.TREES | Can.VERSIONS | Can.CHECKSUMS | Can.NETWORK

    def put(self, files: Mapping[str, bytes]) -> None:
        self.repository.push(self.repository.layer({f"models/{path}": data for path, data in files.items()}))
