"""Decides whether a finished download is the object that the store described."""

import itertools
import threading

from initializer.core.errors import Corrupt
from initializer.core.log import log
from initializer.core.text import abbreviate_list
from initializer.core.types import Checksum
from initializer.fs.files import read_file
from initializer.fs.staging import StagedFile
from initializer.sources.base import Item
from initializer.transfer.checksums import Digests, worth_checking
from initializer.transfer.download import Download
from initializer.transfer.download import Unverified as Unverified

DAMAGE_FIX = "upload it again, and check any proxy on the way."
_MD5_FIX = f"{DAMAGE_FIX} If this store's ETags are not always MD5s, set STORAGE_MD5=false."

# Each costs a pass over the file.
_MAX_OTHER_CHECKSUMS = 8
# S3 allows no smaller part but the last, so a smaller object has only one.
_MIN_PART_SIZE = 5 * 2**20


class WeakChecksumMismatch(Corrupt):
    """Only a hint disagrees, so the fault may lie with the hint. `file` is the download, as unverified."""

    def __init__(self, key: str, hint: Checksum, file: StagedFile) -> None:
        super().__init__(f"{key} does not match the store's {hint.label} checksum", _MD5_FIX)
        self.hint = hint
        self.file = file


def verified(download: Download, digests: Digests) -> StagedFile:
    """Raise Corrupt if a checksum that the store vouches for disagrees, and Doubtful if only a hint does."""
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


def _matching(download: Download, digests: Digests, file: StagedFile, offered: Checksum) -> Checksum:
    """Return `offered` if it matches, or else another reading of it or a better checksum that does."""
    if _matches(offered, digests, file):
        return offered
    source, entry = download.source, download.entry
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


class Hints:
    """Judges the files that only a hint is against. They come last, so that order decides nothing."""

    def __init__(self, *, waivable: bool) -> None:
        self._waivable = waivable
        # The stores where an MD5 has matched, each with the size of the largest file that matched as a whole.
        self._matched: dict[str, int] = {}
        self._lock = threading.Lock()

    def note(self, item: Item, file: StagedFile) -> None:
        if file.verified_by.startswith("md5"):
            origin, size = item.source.origin, file.size if file.verified_by == "md5" else 0
            with self._lock:
                self._matched[origin] = max(size, self._matched.get(origin, 0))

    def may_waive(self, item: Item, doubt: WeakChecksumMismatch) -> bool:
        """Whether no other file shows that the hint should have matched."""
        if not self._waivable:
            return False
        matched = self._matched.get(item.source.origin)
        if matched is None or doubt.hint.may_be_random:
            return True
        # Some stores do not mark the ETag of a multipart upload, and only larger files are uploaded so.
        return doubt.hint.label == "md5" and doubt.file.size > max(matched, _MIN_PART_SIZE)

    def settle(
        self, doubtful: list[tuple[Item, WeakChecksumMismatch]]
    ) -> tuple[list[tuple[Item, StagedFile]], list[Item]]:
        """Return the files to publish as unverified, and the items that are damaged after all."""
        if waived := [(item, doubt.file) for item, doubt in doubtful if self.may_waive(item, doubt)]:
            log.warning(
                "the store's ETag or Content-MD5 is not the MD5 of %s; two downloads agree, and no other "
                "file shows that it should be, so only the size is verified",
                abbreviate_list(sorted(item.entry.key for item, _ in waived), 3),
            )
        return waived, [item for item, doubt in doubtful if not self.may_waive(item, doubt)]
