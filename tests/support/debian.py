"""Debian packages that no other registry has, unpacked into `.tools/` without root or installation."""

import shutil
from pathlib import Path

from tests.support.tools import cached, call


def unpacked(*packages: str) -> Path:
    """The root of these packages' files, without their dependencies."""

    def build(folder: Path) -> None:
        if not shutil.which("apt-get"):
            raise RuntimeError(f"these tests need Debian's or Ubuntu's {', '.join(packages)}")
        # Lists of our own, as the machine's may be missing or stale and only root can update them.
        state = folder / "apt"
        (state / "lists/partial").mkdir(parents=True)
        apt = ("apt-get", "-o", f"Dir::State::Lists={state}/lists", "-o", f"Dir::Cache={state}")
        call(*apt, "update")
        call(*apt, "download", *packages, cwd=state)
        for archive in state.glob("*.deb"):
            call("dpkg-deb", "--extract", archive, folder)
        shutil.rmtree(state)

    return cached(packages, build)
