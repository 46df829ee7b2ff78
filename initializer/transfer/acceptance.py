"""Decides whether a finished download is the object that the store described."""

from initializer.core.errors import Corrupt
from initializer.core.types import Checksum
from initializer.transfer.checksums import Digests
from initializer.transfer.download import Download
from initializer.volume.files import read_file
from initializer.volume.staged import StagedFile


def verified(download: Download, digests: Digests) -> StagedFile:
    entry = download.entry
    if entry.size is None and digests.expected and digests.expected.algorithm.startswith("git-"):
        digests = _read_back(download, digests.expected)  # A blob's hash begins with its size.
    if not digests.match():
        digests = _with_confirmed_parts(download, digests)
    verified_by = (
        digests.expected.label if digests.expected else "none" if entry.size is None else "size-only"
    )
    return StagedFile(
        entry.link_to or download.location,
        download.size,
        digests.sha256.hexdigest(),
        verified_by,
        version_id=download.version_id or entry.version_id,
        link=entry.link_to,
    )


def _with_confirmed_parts(download: Download, failed: Digests) -> Digests:
    """A source guesses that an upload's parts were of one size. Ask, before blaming the bytes."""
    assert failed.expected
    if failed.expected.part_sizes:
        confirmed = download.retry(lambda: download.source.checksum(download.entry, thorough=True))
        if confirmed and confirmed != failed.expected:
            digests = _read_back(download, confirmed)
            if digests.match():
                return digests
    fix = "upload it again, and check any proxy on the way."
    if failed.expected.algorithm == "md5":
        fix += " If this store's ETags are not MD5s, set STORAGE_MD5=false."
    raise Corrupt(f"{download.entry.key} does not match the store's {failed.expected.label} checksum", fix)


def _read_back(download: Download, expected: Checksum) -> Digests:
    digests = Digests(expected, download.size)
    for chunk in read_file(download.location):
        digests.update(chunk)
    return digests
