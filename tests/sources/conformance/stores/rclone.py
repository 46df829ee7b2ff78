"""An rclone remote on MinIO, defined as Seldon's examples do."""

from tests.sources.conformance.store import Can
from tests.sources.conformance.stores import s3
from tests.support.rclone import s3_remote


class Rclone(s3.S3):
    # rclone leaves an archive as it is.
    can = ~Can.ARCHIVES

    def uri(self) -> str:
        return super().uri().replace("s3://", "store:")

    def missing_uri(self) -> str:
        return super().missing_uri().replace("s3://", "store:")

    def env(self) -> dict[str, str]:
        return s3_remote("store", self.endpoint)
