"""Advice about a container's volumes, files and descriptors works when it is followed."""

import os
import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import ANY

import pytest

from tests.advice.scenes import MODEL, Row, Scene, local_scene, row
from tests.fs.mounting import unprivileged, with_mounts
from tests.support.certificates import loopback
from tests.support.command import COMMAND, MANIFEST, Exit, Result, published, run
from tests.support.proxy import FaultProxy
from tests.support.quick import quick
from tests.support.samples import MIB
from tests.support.stand_ins import WebFile

FULL, IN_THE_WAY = Exit.NO_SPACE, Exit.BAD_DESTINATION
LARGE = {"w.bin": bytes(3 * MIB)}
MANY = {f"{number}.txt": b"1" for number in range(40)}


@dataclass
class Container(Scene):
    """Runs the command in a process of its own."""

    command: Sequence[str] = COMMAND

    def run(self, words: str | None = None) -> Result:
        arguments = (words or self.words or f"{self.src} {self.dest}").split()
        return run(*map(self.filled, arguments), env=self.env, command=[*map(self.filled, self.command)])


def started_by(command) -> dict:
    return {"DO": lambda scene: setattr(scene, "command", command())}


def volume(options: str) -> dict:
    """A tmpfs at DEST. It ends with the run, so its files are copied to the directory below it."""
    keep = (
        "[ $code != 0 ] || { cp -a $tmp/dest $tmp/kept && umount $tmp/dest && cp -aT $tmp/kept $tmp/dest; }"
    )
    return started_by(lambda: with_mounts(f"mount -t tmpfs -o {options} volume $tmp/dest", keep))


def bound_at(path: str) -> dict:
    """Another mount below DEST, of the directory that is there anyway."""
    at = f"$tmp/dest/{path}"
    return started_by(lambda: with_mounts(f"mkdir -p {at} && mount --bind {at} {at}"))


def open_files(limit: int) -> dict:
    return started_by(lambda: ("prlimit", f"--nofile={limit}", *COMMAND))


def closed_to_the_user(scene: Container) -> None:
    scene.command = unprivileged()
    (scene.tmp / "dest").chmod(0o555)


def close_the_manifest(scene: Container) -> None:
    quick(scene.filled(scene.src), scene.tmp / "dest").ok()
    (scene.tmp / "dest" / MANIFEST).chmod(0)
    # Root reads any file unless it gives up that right.
    if not os.geteuid():
        scene.command = ("setpriv", "--bounding-set=-dac_override,-dac_read_search", *COMMAND)


CASES = [
    row(FULL, "give it a larger volume", {"FILES": LARGE} | volume("size=2m"), volume("size=4m"), LARGE),
    row(FULL, "more space or inodes", {"FILES": MANY} | volume("nr_inodes=20"), volume("nr_inodes=99"), MANY),
    row(
        IN_THE_WAY,
        "mount a directory there that UID",
        {"DO": closed_to_the_user},
        {"DO": lambda scene: (scene.tmp / "dest").chmod(0o777)},
    ),
    row(
        IN_THE_WAY,
        "first fetch those files into it in a run of their own",
        bound_at("sub"),
        {"DO": lambda scene: scene.run("$tmp/model/sub $tmp/dest/sub").ok()},
        MODEL | {f"sub/{MANIFEST}": ANY},
    ),
    row(IN_THE_WAY, "mount it elsewhere", bound_at("sub"), bound_at("elsewhere")),
    row(
        IN_THE_WAY,
        "check its permissions",
        {"DO": close_the_manifest},
        {"DO": lambda scene: (scene.tmp / "dest" / MANIFEST).chmod(0o644)},
    ),
    row(Exit.BAD_CONFIG, "raise the limit on open files", open_files(8), open_files(64)),
]


@pytest.mark.parametrize("case", CASES)
def test_advice_on_a_container(case: Row, tmp_path: Path) -> None:
    (tmp_path / "dest").mkdir()

    Container(**vars(local_scene(tmp_path))).follow(case)


@pytest.fixture
def from_the_web(tmp_path: Path, front: FaultProxy) -> Container:
    front.upstream = WebFile(b"text")
    env = {"SSL_CERT_FILE": loopback().ca, "STORAGE_RETRY_SECONDS": 0}
    return Container(
        tmp_path, "$url/notes.txt", env, lambda _: None, front=front, model={"notes.txt": b"text"}
    )


def test_libcurl_works_once_it_may_open_more_files(from_the_web: Container) -> None:
    # Only one limit leaves enough descriptors for all that comes before libcurl, and no more.
    for limit in (10, 11, 9, 12, 13, 14):
        from_the_web.apply(open_files(limit))
        if "libcurl" in (failed := from_the_web.run()).output:
            break
    failed.fails(Exit.BAD_CONFIG, "libcurl has run out", "Fix: raise the limit on open files (ulimit -n)")

    from_the_web.apply(open_files(64))

    from_the_web.run().ok()
    assert published(from_the_web.tmp / "dest") == from_the_web.model


def test_https_works_once_the_systems_cas_are_repaired(from_the_web: Container) -> None:
    if not os.path.isfile(system := ssl.get_default_verify_paths().openssl_cafile):
        pytest.skip("this system has no CA bundle of its own")
    damaged = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
    from_the_web.src = f"{from_the_web.front.tls_url}/notes.txt"
    from_the_web.command = with_mounts(f"mount --bind $tmp/bundle {system}")
    repaired = {"$tmp/bundle": Path(system).read_bytes()}

    from_the_web.follow(
        Row(Exit.BAD_CONFIG, "repair the image's CA certificates", {"$tmp/bundle": damaged}, repaired, None)
    )
