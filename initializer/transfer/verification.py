"""Decides whether a finished download is the object that the store described.

A hint is a weak checksum: a value such as an ETag that is usually the MD5 of the bytes, but that the store
does not vouch for.
"""

import itertools
import threading
from typing import TYPE_CHECKING

from initializer.core.errors import ENCODING_FIX, Corrupt, Mismatch
from initializer.core.log import abbreviate_list, log
from initializer.core.types import Checksum
from initializer.fs.files import read_file
from initializer.fs.staging import StagedFile
from initializer.sources.base import Item
from initializer.transfer.checksums import Digests, worth_checking

if TYPE_CHECKING:
    from initializer.transfer.download import Download

DAMAGE_FIX = f"upload it again, and check any proxy on the way. {ENCODING_FIX}"
_MD5_FIX = f"{DAMAGE_FIX} If this store's ETags are not always MD5s, set STORAGE_MD5=false."
RELEASE_FIX = "delete any changed file from the release and push the model again, or push another release."

# Each costs a pass over the file.
_MAX_OTHER_CHECKSUMS = 8
# S3 allows no smaller part but the last, so a smaller object has only one.
_MIN_UPLOAD_PART_BYTES = 5 * 2**20


class Unverified(Corrupt):
    """--require-checksum is set, and there is none to check. Another download would not help."""

    def __init__(self, key: str) -> None:
        super().__init__(
            f"{key} has no checksum that could be verified, and --require-checksum is set",
            "upload it with a checksum, or drop that option and pin the model with --lock.",
        )


class WeakChecksumMismatch(Corrupt):
    """Only a hint disagrees, so the hint may be what is wrong. `file` is the download, as unverified."""

    def __init__(self, key: str, hint: Checksum, file: StagedFile) -> None:
        super().__init__(f"{key} does not match the store's {hint.label} checksum", _MD5_FIX)
        self.hint = hint
        self.file = file


class ReleaseMismatch(Mismatch):
    """A file differs from its release's lock file. `sha256` is that of the download."""

    def __init__(self, uri: str, path: str, sha256: str) -> None:
        super().__init__(f"{uri} differs from its release's lock: {path} (changed)", RELEASE_FIX)
        self.sha256 = sha256


def verify_download(download: "Download", digests: Digests) -> StagedFile:
    """Compare a download with the store's checksums, and return its staged file.

    Raises Corrupt if a checksum that the store vouches for disagrees, WeakChecksumMismatch if only a hint
    does, and ReleaseMismatch if a release's lock file does.
    """
    entry = download.entry
    file = StagedFile(
        entry.link_to or download.location,
        download.size,
        digests.sha256.hexdigest(),
        "none" if entry.size is None else "size-only",
        version_id=download.version_id or entry.version_id,
        link=entry.link_to,
    )
    matched = [_matching(download, digests, file, checksum) for checksum in download.checksums()]
    if matched:
        file.verified_by = matched[0].label
    return file


def _matching(download: "Download", digests: Digests, file: StagedFile, offered: Checksum) -> Checksum:
    """Return `offered` if it matches, or else another reading of it or a better checksum that does."""
    if _matches(offered, digests, file):
        return offered
    source, entry = download.source, download.entry
    if offered.from_lock:
        raise ReleaseMismatch(source.uri, entry.path, file.sha256)
    others = download.retry(
        lambda: list(itertools.islice(source.other_checksums(entry, offered), _MAX_OTHER_CHECKSUMS))
    )
    vouched = worth_checking([c for c in (offered, *others) if not c.hint], md5=download.settings.md5)
    for other in others:
        usable = other != offered and (download.settings.md5 or other.algorithm != "md5")
        if usable and not (vouched and other.hint) and _matches(other, digests, file):
            return other
    if vouched:
        fix = DAMAGE_FIX if vouched[0].algorithm != "md5" else _MD5_FIX
        raise Corrupt(f"{entry.key} does not match the store's {vouched[0].label} checksum", fix)
    raise WeakChecksumMismatch(entry.key, offered, file)


def _matches(checksum: Checksum, digests: Digests, file: StagedFile) -> bool:
    if checksum.label == "sha256":
        return checksum.value.hex() == file.sha256
    # A git blob's hash begins with its size, which the listing may not have given.
    if checksum != digests.expected or (checksum.algorithm.startswith("git-") and digests.size is None):
        digests = Digests(checksum, file.size)
        for chunk in read_file(file.location):
            digests.update(chunk)
    return digests.match()


class HintChecker:
    """Decides whether to accept a file that only a hint disagrees with.

    That depends on whether the store's hints were right for other files. So it is decided after all the
    downloads, where their order cannot matter.
    """

    def __init__(self, *, waivable: bool) -> None:
        self._waivable = waivable
        # The stores where an MD5 has matched, each with the size of the largest file that matched as a whole.
        self._matched: dict[str, int] = {}
        self._lock = threading.Lock()

    def record(self, item: Item, file: StagedFile) -> None:
        """Remember that the store's MD5 was right for this file, if it was."""
        if file.verified_by.startswith("md5"):
            origin, size = item.source.origin, file.size if file.verified_by == "md5" else 0
            with self._lock:
                self._matched[origin] = max(size, self._matched.get(origin, 0))

    def may_waive(self, item: Item, mismatch: WeakChecksumMismatch) -> bool:
        """Whether no other file shows that the hint should have matched."""
        if not self._waivable:
            return False
        matched = self._matched.get(item.source.origin)
        if matched is None or mismatch.hint.may_be_random:
            return True
        # Some stores do not mark the ETag of a multipart upload, and only larger files are uploaded so.
        return mismatch.hint.label == "md5" and mismatch.file.size > max(matched, _MIN_UPLOAD_PART_BYTES)

    def settle(
        self, mismatches: list[tuple[Item, WeakChecksumMismatch]]
    ) -> tuple[list[tuple[Item, StagedFile]], list[Item]]:
        """Return the files to publish as unverified, and the items that are damaged after all."""
        if waived := [
            (item, mismatch.file) for item, mismatch in mismatches if self.may_waive(item, mismatch)
        ]:
            log.warning(
                "the store's ETag or Content-MD5 is not the MD5 of %s; two downloads agree, and no other "
                "file shows that it should be, so only the size is verified",
                abbreviate_list(sorted(item.entry.key for item, _ in waived), 3),
            )
        return waived, [item for item, mismatch in mismatches if not self.may_waive(item, mismatch)]
