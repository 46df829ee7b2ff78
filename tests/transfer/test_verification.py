"""A guess is not a checksum, and a checksum is never waived."""

import base64
import hashlib
import zlib
from pathlib import Path

import pytest

from initializer import Settings
from initializer.core.errors import Corrupt
from initializer.core.retry import Retry
from initializer.core.types import Checksum, Entry
from initializer.sources.base import Source
from initializer.transfer.download import Download
from initializer.transfer.progress import Progress
from initializer.transfer.verification import WeakChecksumMismatch, verify_download
from tests.support.command import Exit, manifest_files, tree
from tests.support.minio import Bucket, is_download
from tests.support.proxy import ALWAYS, FaultProxy, Flip, Rewrite, Status
from tests.support.quick import quick
from tests.support.samples import KIB, MIB, noise
from tests.support.stand_ins import WebFile

CONTENT = noise(20 * KIB)
WRONG_MD5 = hashlib.md5(b"something else")
# An ETag that only looks like an MD5, and an MD5 that Azure kept from an earlier upload.
FALSE_HINTS = {
    "etag": {"etag": f'"{WRONG_MD5.hexdigest()}"', "x-amz-request-id": "1"},
    "content-md5": {"x-ms-blob-content-md5": base64.b64encode(WRONG_MD5.digest()).decode()},
}


def is_read(request) -> bool:
    return request.headers.get("range") != "bytes=0-0"


@pytest.mark.parametrize("size", [20 * KIB, 9 * MIB], ids=["stream", "parts"])
@pytest.mark.parametrize("headers", FALSE_HINTS.values(), ids=FALSE_HINTS)
def test_a_false_hint_is_waived_once_two_downloads_agree(dest: Path, headers, size: int) -> None:
    with FaultProxy(WebFile(noise(size), headers)) as web:
        quick(f"{web.url}/w.bin", dest).ok("two downloads agree")

    assert web.sent(is_read) == 2 * size
    assert tree(dest) == {"w.bin": noise(size)}
    assert manifest_files(dest)["w.bin"]["verified_by"] == "size-only"


def test_under_a_false_hint_a_damaged_download_is_outvoted(dest: Path) -> None:
    with FaultProxy(WebFile(CONTENT, FALSE_HINTS["etag"])) as web:
        web.add(Flip(at=5), is_read, skip=1)
        quick(f"{web.url}/w.bin", dest).ok()

    assert len(web.seen(is_read)) == 3
    assert tree(dest) == {"w.bin": CONTENT}


def test_downloads_that_all_differ_are_refused(dest: Path) -> None:
    with FaultProxy(WebFile(CONTENT, FALSE_HINTS["etag"])) as web:
        for number in range(3):
            web.add(Flip(at=5 + number), is_read, skip=number)
        quick(f"{web.url}/w.bin", dest).fails(Exit.CORRUPT).left_unpublished(dest)


def test_a_checksum_that_the_store_vouches_for_is_never_waived(dest: Path) -> None:
    with FaultProxy(WebFile(CONTENT, {"x-checksum-md5": WRONG_MD5.hexdigest()})) as web:
        quick(f"{web.url}/w.bin", dest).fails(Exit.CORRUPT, "3 downloads").left_unpublished(dest)


def put_bare(bucket: Bucket, *names: str) -> None:
    for name in names:
        bucket.minio.plain_client.put_object(Bucket=bucket.name, Key=f"m/{name}", Body=noise(KIB, name))


def reading(name: str):
    return lambda request: is_download(request) and request.path.endswith(name)


@pytest.mark.parametrize("damaged", ["a", "z"], ids=["fetched-first", "fetched-last"])
def test_one_true_hint_shows_that_a_false_one_is_damage(
    bucket: Bucket, proxy: FaultProxy, dest: Path, damaged: str
) -> None:
    put_bare(bucket, "a", "z")
    proxy.add(Flip(at=5), reading(damaged), times=ALWAYS)
    env = bucket.env(proxy.url) | {"STORAGE_CONNECTIONS": 1}

    for _run in ("fresh", "with the other file in the ledger"):
        quick(bucket.uri("m"), dest, env).fails(Exit.CORRUPT, f"m/{damaged}").left_unpublished(dest)


def test_a_published_file_is_evidence_too(bucket: Bucket, proxy: FaultProxy, dest: Path) -> None:
    put_bare(bucket, "a")
    quick(bucket.uri("m"), dest, bucket.env(proxy.url)).ok()
    put_bare(bucket, "z")
    proxy.add(Flip(at=5), reading("z"), times=ALWAYS)

    quick(bucket.uri("m"), dest, bucket.env(proxy.url)).fails(Exit.CORRUPT)


def test_what_a_run_without_md5_finished_is_checked_by_the_next(
    bucket: Bucket, proxy: FaultProxy, dest: Path
) -> None:
    put_bare(bucket, "a", "z")
    env = bucket.env(proxy.url) | {"STORAGE_CONNECTIONS": 1}
    flip = proxy.add(Flip(at=5), reading("a"))
    refusal = proxy.add(Status(403), reading("z"), times=ALWAYS)
    quick(bucket.uri("m"), dest, env | {"STORAGE_MD5": "false"}).fails(Exit.DENIED)
    proxy.remove(refusal)

    quick(bucket.uri("m"), dest, env).ok()

    assert flip.hits == 1
    assert tree(dest) == {name: noise(KIB, name) for name in "az"}


def test_a_checksum_that_only_ranged_replies_carry_is_used(dest: Path) -> None:
    content = noise(9 * MIB)
    offer = {"x-checksum-sha1": hashlib.sha1(content).hexdigest()}
    with FaultProxy(WebFile(content)) as web:
        web.add(Rewrite(lambda _, reply: reply.headers.update(offer)), is_read, times=ALWAYS)
        web.add(Flip(at=5), is_read)
        quick(f"{web.url}/w.bin", dest).ok()

    assert tree(dest) == {"w.bin": content}
    assert manifest_files(dest)["w.bin"]["verified_by"] == "sha1"


@pytest.mark.parametrize(
    ("size", "headers", "reads"),
    [(KIB, {}, 1), (9 * MIB, {}, 1), (KIB, FALSE_HINTS["etag"], 3)],
    ids=["none-in-a-stream", "none-in-parts", "false-hint"],
)
def test_require_checksum_fails_what_cannot_be_verified(dest: Path, size: int, headers, reads: int) -> None:
    env = {"STORAGE_REQUIRE_CHECKSUM": "true", "STORAGE_CONNECTIONS": 1}
    with FaultProxy(WebFile(noise(size), headers)) as web:
        quick(f"{web.url}/w.bin", dest, env).fails(Exit.CORRUPT, "w.bin").left_unpublished(dest)

    assert len(web.seen(lambda request: is_read(request) and request.offset == 0)) == reads


CRC = Checksum("crc32", zlib.crc32(CONTENT).to_bytes(4))
COMPOSITE = Checksum("crc32", zlib.crc32(CRC.value).to_bytes(4), (len(CONTENT),))
UNMARKED = Checksum("crc32", COMPOSITE.value)
TRUE_HINT = Checksum("md5", hashlib.md5(CONTENT).digest(), hint=True)
FALSE_HINT = Checksum("md5", WRONG_MD5.digest(), hint=True)
VERDICTS = {
    "another-reading": ([UNMARKED], [COMPOSITE], "crc32-multipart"),
    "a-better-checksum": ([FALSE_HINT], [CRC], "crc32"),
    "a-better-checksum-that-disagrees": ([FALSE_HINT], [UNMARKED], Corrupt),
    "a-hint-cannot-overrule": ([UNMARKED], [TRUE_HINT], Corrupt),
    "a-hint-beside-a-checksum-is-ignored": ([FALSE_HINT, CRC], [], "crc32"),
    "listing-and-reply-both-count": ([Checksum("sha256", bytes(32)), CRC], [], Corrupt),
    "only-hints": ([FALSE_HINT], [], WeakChecksumMismatch),
}


@pytest.mark.parametrize(("offered", "others", "expected"), VERDICTS.values(), ids=VERDICTS)
def test_the_verdict(tmp_path: Path, offered: list[Checksum], others: list[Checksum], expected) -> None:
    class Store(Source):
        snapshot = open = None

        def other_checksums(self, entry: Entry, failed: Checksum) -> list[Checksum]:
            return others

    (tmp_path / "file").write_bytes(CONTENT)
    entry, settings = Entry("w", "w", len(CONTENT), "1", offered[0]), Settings()
    download = Download(Store(), entry, str(tmp_path / "file"), Retry(settings), settings, Progress(0))
    download.size, download.offered = len(CONTENT), set(offered[1:])
    digests = download.new_digests()
    digests.update(CONTENT)

    try:
        outcome = verify_download(download, digests).verified_by
    except Corrupt as error:
        outcome = type(error)

    assert outcome == expected
