"""The guest's disks. Each is built once into `.tools/`, and named after what went into it.

A guest never writes to a kept disk, so several checkouts may use one at once. The checkout's own source is
on a small disk that is made for each session.
"""

import contextlib
import hashlib
import os
import platform
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tests.cluster.apiserver import VERSION as KUBERNETES
from tests.image.build import SUITE
from tests.support import tools
from tests.support.minio import minio_program
from tests.support.rclone import rclone_program

# Where Debian's Python, in the guest and in the image, finds our package.
SITE_PACKAGES = "opt/venv/lib/python3.11/site-packages"

_HOST_PACKAGES = {
    "qemu-system-x86_64": "qemu-system-x86",
    "mmdebstrap": "mmdebstrap",
    "debootstrap": "debootstrap",
    "buildah": "buildah",
    "mkfs.ext4": "e2fsprogs",
}
_GUEST_PACKAGES = (
    *("linux-image-cloud-amd64", "kmod", "iproute2", "procps", "e2fsprogs", "tini", "busybox-static"),
    *("containerd", "runc", "docker.io"),
    *("nfs-kernel-server", "samba", "cifs-utils", "fuse3"),
    *("python3", "ca-certificates", "curl"),
)
_INITRAMFS_MODULES = "virtio_pci virtio_blk ext4 crc32c_generic"
# All else that the guest does at boot is on the checkout's disk, so that changing it rebuilds nothing.
_INIT = """#!/bin/sh
mount -o ro /dev/vdb /checkout && exec tini -- sh /checkout/tests/node/inside/boot.sh
"""


def require_host() -> None:
    assert platform.machine() == "x86_64", "the guest is built for amd64, on amd64"
    assert os.geteuid() == 0, "building the guest needs chroot: run these tests as root"
    missing = [package for program, package in _HOST_PACKAGES.items() if not shutil.which(program)]
    assert not missing, f"run: apt-get install {' '.join(missing)}"


def digest_of(*paths: str) -> str:
    return hashlib.sha256(b"".join((tools.ROOT / path).read_bytes() for path in paths)).hexdigest()


def make_disk(file: Path, size: str, contents: Path | None = None) -> Path:
    """A sparse ext4 disk that holds the directory `contents`."""
    options = ("-E", "lazy_itable_init=0,lazy_journal_init=0", *(("-d", contents) if contents else ()))
    tools.call("mkfs.ext4", "-q", "-F", "-m", 0, "-b", 4096, *options, file, size)
    return file


@contextlib.contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=parent) as directory:
        os.chmod(directory, 0o755)
        yield Path(directory)


def system() -> Path:
    """The directory with the guest's `vmlinuz`, `initrd`, `root.img` and `busybox`."""
    programs = [
        minio_program(),
        rclone_program(),
        tools.conda(f"kubernetes-server=={KUBERNETES}") / "bin/kubelet",
    ]

    def build(directory: Path) -> None:
        with scratch(directory) as root:
            _bootstrap(root)
            _install_dependencies(root)
            for program in programs:
                shutil.copy(program, root / "usr/local/bin")
            (root / "usr/local/bin/storage-initializer").symlink_to("/checkout/initializer-entrypoint")
            (root / SITE_PACKAGES / "initializer").symlink_to("/checkout/initializer")
            (root / "checkout").mkdir()
            (root / "guest-init").write_text(_INIT)
            (root / "guest-init").chmod(0o755)
            next(root.glob("boot/vmlinuz-*")).rename(directory / "vmlinuz")
            next(root.glob("boot/initrd.img-*")).rename(directory / "initrd")
            shutil.copy(root / "bin/busybox", directory)
            make_disk(directory / "root.img", "8G", root)

    versions = [program.parents[1].name for program in programs]
    pins = ["node-system", SUITE, *_GUEST_PACKAGES, _INIT, *versions, digest_of("requirements/runtime.txt")]
    return tools.cached(pins, build)


def _bootstrap(root: Path) -> None:
    config = '"$1"/etc/initramfs-tools'
    tools.call(
        "mmdebstrap",
        "--variant=minbase",
        f"--include={','.join(_GUEST_PACKAGES)}",
        *(f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "man", "locale")),
        "--dpkgopt=force-unsafe-io",
        f"--essential-hook=mkdir -p {config}/conf.d {config}/../../usr/share/initramfs-tools/modules.d",
        rf"--essential-hook=printf 'MODULES=list\nBUSYBOX=n\nCOMPRESS=gzip\n' > {config}/conf.d/guest",
        rf"--essential-hook=printf '%s\n' {_INITRAMFS_MODULES}"
        ' > "$1"/usr/share/initramfs-tools/modules.d/guest',
        '--customize-hook=chroot "$1" python3 -m venv --without-pip /opt/venv',
        SUITE,
        root,
    )


def _install_dependencies(root: Path) -> None:
    """The image's Python packages but gssapi, which has no wheel, so that most cases need no container."""
    tools.uv(
        *("pip", "install", "--python", tools.interpreter("3.11"), "--target", root / SITE_PACKAGES),
        *("--python-platform", "x86_64-manylinux_2_36", "--link-mode", "copy", "--compile-bytecode"),
        *("--requirements", "pyproject.toml", "--constraints", "requirements/runtime.txt"),
        cwd=tools.ROOT,
    )


def copy_checkout(directory: Path) -> Path:
    """Our package as the Dockerfile installs it, its entrypoint, and the test code that runs in the guest."""
    ignore = shutil.ignore_patterns("__pycache__")
    for path in ("initializer", "tests/support", "tests/node/inside"):
        shutil.copytree(tools.ROOT / path, directory / path, ignore=ignore)
    shutil.copy(tools.ROOT / "scripts/initializer-entrypoint", directory)
    compile_all = ("-m", "compileall", "-q", "--invalidation-mode", "unchecked-hash")
    tools.call(tools.interpreter("3.11"), *compile_all, directory)
    tools.call("chmod", "-R", "a+rX", directory)
    (directory / "initializer-entrypoint").chmod(0o755)
    return directory
