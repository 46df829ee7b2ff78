"""Azure Files, on a stand-in."""

import re
from pathlib import Path

from tests.support import azure_files
from tests.support.azure_files import Share
from tests.support.azurite import ACCOUNT, KEY, is_download, is_listing
from tests.support.command import Exit, run, tree
from tests.support.proxy import ALWAYS, FaultProxy, Reply, Request, Rewrite, Status
from tests.support.rclone import remote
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
