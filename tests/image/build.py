"""Builds the Dockerfile with buildah, which needs no daemon, on a base that needs no image registry.

TEST_BASE_IMAGE names a base to pull instead of the debootstrap stand-in; `default` is the Dockerfile's.
TEST_LIBCURL=system builds pycurl against the base's libcurl.
"""

import json
import os
import platform
import shutil
import ssl
from pathlib import Path

from tests.support import tools

NAME = "localhost/storage-initializer:test"
SUITE = "bookworm"


def require(*programs: str) -> None:
    assert os.geteuid() == 0, "the image tests use chroot and mounts: run them as root"
    missing = [program for program in programs if not shutil.which(program)]
    assert not missing, f"run: apt-get install {' '.join(missing)}"


def stand_in_root() -> Path:
    """Minimal Debian with Python and, as in python:slim, no bytecode, manuals or package lists."""
    require("debootstrap")

    def bootstrap(folder: Path) -> None:
        root = folder / "root"
        tools.call("debootstrap", "--variant=minbase", "--include=python3,ca-certificates", SUITE, root)
        bulk = ("usr/lib/python3*/**/__pycache__", "usr/share/doc/*", "usr/share/locale/*", "dev/*")
        for pattern in (*bulk, "var/cache/apt/archives/*.deb", "var/lib/apt/lists/*_*"):
            for path in list(root.glob(pattern)):
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        # pip must trust what this machine trusts, in case its index is behind a private CA.
        if trusted := ssl.get_default_verify_paths().cafile:
            shutil.copy(trusted, root / "etc/pip-ca.pem")
            (root / "etc/pip.conf").write_text("[global]\ncert = /etc/pip-ca.pem\n")

    return tools.cached([f"debian-{SUITE}", platform.machine()], bootstrap) / "root"


class Buildah:
    """buildah with a store of its own in `folder`."""

    def __init__(self, folder: Path) -> None:
        require("buildah")
        self.folder = folder
        self.command = ["buildah", "--storage-driver", "vfs"]
        self.command += ["--root", folder / "store", "--runroot", folder / "run"]

    def __call__(self, *arguments: object) -> str:
        return tools.call(*self.command, *arguments, env={"BUILDAH_ISOLATION": "chroot"}).strip()

    def build(self) -> None:
        options = [f"--build-arg={name}={value}" for name, value in self._base_arguments().items()]
        if libcurl := os.environ.get("TEST_LIBCURL"):
            options.append(f"--build-arg=LIBCURL={libcurl}")
        self("build", "--layers=false", "--tag", NAME, *options, tools.ROOT)

    def _base_arguments(self) -> dict[str, str]:
        if base := os.environ.get("TEST_BASE_IMAGE"):
            return {} if base == "default" else {"BASE_IMAGE": base}
        container = self("from", "scratch")
        self("add", container, stand_in_root(), "/")
        self(
            "config", "--env", "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container
        )
        self("commit", "--rm", container, "localhost/stand-in:test")
        return {"BASE_IMAGE": "localhost/stand-in:test", "BUILD_PACKAGES": "python3-dev python3-venv"}

    def config(self) -> dict:
        return json.loads(self("inspect", "--type", "image", NAME))["OCIv1"]["config"]

    def compressed_layer_sizes(self) -> list[int]:
        """What a node would pull, the base first."""
        layout = self.folder / "oci"
        self("push", "--compression-format", "gzip", NAME, f"oci:{layout}")
        digest = json.loads((layout / "index.json").read_bytes())["manifests"][0]["digest"]
        manifest = json.loads((layout / "blobs" / digest.replace(":", "/")).read_bytes())
        return [layer["size"] for layer in manifest["layers"]]
