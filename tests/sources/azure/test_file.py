"""Azure Files, on a stand-in."""

import re
import threading
from pathlib import Path

import pytest

from tests.support import azure_files
from tests.support.azure_files import Share
from tests.support.azurite import ACCOUNT, KEY, is_download, is_listing
from tests.support.command import Exit, manifest_files, run, tree
from tests.support.proxy import ALWAYS, Call, FaultProxy, Reply, Request, Rewrite, Status
from tests.support.quick import quick
from tests.support.rclone import remote
from tests.support.samples import MIB, digests, noise
from tests.support.tunnel import Tunnel


def test_a_folder_keeps_its_prefix(share: Share, share_proxy: FaultProxy, dest: Path) -> None:
    model = {"simple_string/1/model.graphdef": b"graph", "simple_string/config.pbtxt": b""}
    share.replace(model | {"simple_string-2/a": b"sibling"})

    run(share.uri("simple_string/"), dest, env=share.env(share_proxy.url)).ok()

    assert tree(dest) == model


def test_any_depth_any_number_of_pages_and_odd_names(
    share: Share, share_proxy: FaultProxy, dest: Path
) -> None:
    files = {
        "m/" + "d/" * 12 + "deep": b"1",
        "m/dot.": b"2",
        "m/dot": b"3",
        "m/<&>\uffff": b"4",
        "m/z/a": b"5",
    }
    share.replace(files)
    share.page_size = 2

    run(share.uri("m"), dest, env=share.env(share_proxy.url)).ok()

    assert tree(dest) == files


def test_a_listing_without_etags_still_pins_and_a_busy_file_is_waited_for(
    share: Share, share_proxy: FaultProxy, dest: Path
) -> None:
    def drop_etags(_: Request, reply: Reply) -> None:
        reply.body = re.sub(rb"<Etag>.*?</Etag>", b"", reply.body)

    share.replace({"a": b"1"})
    share_proxy.add(Rewrite(drop_etags), is_listing, times=ALWAYS)
    busy = share_proxy.add(Status(409, {"x-ms-error-code": "SharingViolation"}), is_download)

    run(share.uri(), dest, env=share.env(share_proxy.url)).ok()

    assert tree(dest) == {"a": b"1"}
    assert busy.hits == 1


@pytest.mark.parametrize("path", ["m", "m/a"])
def test_an_nfs_share_is_read(share: Share, share_proxy: FaultProxy, dest: Path, path: str) -> None:
    share.replace({"m/a": b"1", "m/d/b": b"2"})
    share.nfs = True

    quick(share.uri(path), dest, share.env(share_proxy.url)).ok()

    assert tree(dest) == ({"m/a": b"1", "m/d/b": b"2"} if path == "m" else {"a": b"1"})
    assert len(share_proxy.seen(lambda request: "include" in request.query)) <= 1
    assert {file["modified"] for file in manifest_files(dest).values()} == {1704067200}


def test_an_md5_left_from_before_an_smb_write_gives_way_to_what_azure_computes(
    share: Share, share_proxy: FaultProxy, dest: Path
) -> None:
    files = {"small": b"content", "large": noise(9 * MIB)}
    share.replace(files)
    share.properties = {name: {"content-md5": "A" * 22 + "=="} for name in files}

    quick(share.uri(), dest, share.env(share_proxy.url)).ok("does not match its Content-MD5")

    assert digests(tree(dest)) == digests(files)
    assert {file["verified_by"] for file in manifest_files(dest).values()} == {"md5-multipart"}


def test_a_required_checksum_is_computed_for_a_file_that_has_none(
    share: Share, share_proxy: FaultProxy, dest: Path
) -> None:
    share.replace({"a": b"content"})
    share.properties = {"a": {"content-md5": ""}}

    quick(share.uri(), dest, share.env(share_proxy.url) | {"STORAGE_REQUIRE_CHECKSUM": "true"}).ok()

    assert manifest_files(dest)["a"]["verified_by"] == "md5-multipart"


def test_a_folder_that_never_ends_is_refused(share: Share, share_proxy: FaultProxy, dest: Path) -> None:
    def next_page(request: Request) -> Reply:
        number = int(request.query.get("marker", 0)) + 1
        entries = f"<Entries><Directory><Name>{number}</Name></Directory></Entries>"
        return Reply(
            body=f"<EnumerationResults>{entries}<NextMarker>{number}</NextMarker></EnumerationResults>".encode()
        )

    share_proxy.add(Call(next_page), is_listing, times=ALWAYS)

    result = quick(share.uri(), dest, share.env(share_proxy.url) | {"STORAGE_MAX_FILES": 20})

    result.fails(Exit.UNSAFE_CONTENT, "20")


def test_a_gateways_404_is_not_taken_for_an_empty_folder(
    share: Share, share_proxy: FaultProxy, dest: Path
) -> None:
    share.replace({"m/a": b"1", "m/d/b": b"2"})
    share_proxy.add(Status(404), lambda request: request.path.endswith("/m/d"), times=ALWAYS)

    quick(share.uri("m"), dest, share.env(share_proxy.url)).fails(Exit.NOT_FOUND).left_unpublished(dest)


def test_a_share_is_read_where_no_thread_can_start(
    share: Share, share_proxy: FaultProxy, dest: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    share.replace(files := {"a": b"1", "d/b": b"2", "e/c": b"3"})
    start = threading.Thread.start

    def refuse_pools(thread: threading.Thread) -> None:
        if thread.name.endswith("(_work)"):
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", refuse_pools)

    quick(share.uri(), dest, share.env(share_proxy.url)).ok()

    assert tree(dest) == files


def test_a_share_with_no_bottom_is_refused(share: Share, share_proxy: FaultProxy, dest: Path) -> None:
    body = (
        b"<EnumerationResults><Entries><Directory><Name>d</Name></Directory></Entries></EnumerationResults>"
    )
    share_proxy.add(Status(200, body=body), is_listing, times=ALWAYS)

    run(share.uri(), dest, env=share.env(share_proxy.url)).fails(Exit.UNSAFE_CONTENT, "levels deep")


def test_each_credential_reads_and_none_is_an_error(
    share: Share, share_proxy: FaultProxy, tunnel: Tunnel, tmp_path: Path
) -> None:
    share.replace({"m/a": b"1"})
    tunnel.routes = {azure_files.HOST: share_proxy.url}
    # A Blob endpoint, as KServe's Azure secret may hold, is not the share's.
    env = tunnel.env() | {"AZURE_SERVICE_URL": f"https://{ACCOUNT}.blob.core.windows.net"}
    files_remote = remote("fs", type="azurefiles", account=ACCOUNT, key=KEY, share_name=share.name)

    run(share.uri("m"), tmp_path / "key", env=env | {"AZURE_STORAGE_ACCESS_KEY": KEY}).ok()
    run(share.uri("m"), tmp_path / "token", env=env | {"AZURE_ACCESS_TOKEN": azure_files.TOKEN}).ok()
    run(f"{share.uri('m')}?{azure_files.SAS}", tmp_path / "sas", env=env).ok()
    run("fs:m", tmp_path / "rclone", env=env | files_remote).ok()

    assert [tree(tmp_path / name) for name in ("key", "token", "sas")] == [{"m/a": b"1"}] * 3
    assert tree(tmp_path / "rclone") == {"a": b"1"}
    run(share.uri("m"), tmp_path / "none", env=env).fails(Exit.DENIED, "AZURE_STORAGE_ACCESS_KEY")
    absent = f"https://{azure_files.HOST}/absent/m?{azure_files.SAS}"
    run(absent, tmp_path / "none", env=env).fails(Exit.NOT_FOUND, "share's name")
