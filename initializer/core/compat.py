"""What `--compat` changes: the ways in which the images that we replace lay out the same source."""

from dataclasses import dataclass
from typing import Literal

# The kinds of source that the profiles treat differently. A "repository" (git, a hub, a model registry) is
# never unpacked, and a "store" is any other tree of files.
SourceKind = Literal["s3", "store", "web", "repository"]


@dataclass(frozen=True, kw_only=True)
class Profile:
    """How one of the images that we replace lays out a source. `--compat` chooses among them."""

    # The kinds of source from which a sole archive is unpacked.
    unpacks: tuple[SourceKind, ...]
    # The kinds of source from which a single object keeps the directories of its key.
    keeps_whole_key: tuple[SourceKind, ...] = ()
    # A gzip-encoded GCS object lands inflated.
    inflates_gcs: bool = True
    # Where GCS has both `a` and `a/b`, the path `a` means the directory.
    prefers_gcs_directory: bool = True
    # Files from an Azure share land at their whole path in the share.
    keeps_share_path: bool = True
    # Files on the claim that the server mounts too are linked, and not copied.
    links_claim: bool = True
    # Any scheme may be the name of a remote in rclone's config file.
    schemes_are_remotes: bool = False


PROFILES = {
    "kserve": Profile(unpacks=("s3", "store", "web")),
    "kfserving": Profile(unpacks=("web",), keeps_whole_key=("s3",)),
    "rclone": Profile(
        unpacks=(),
        inflates_gcs=False,
        prefers_gcs_directory=False,
        keeps_share_path=False,
        links_claim=False,
        schemes_are_remotes=True,
    ),
}
