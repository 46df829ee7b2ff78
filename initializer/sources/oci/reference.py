"""The parts of an image reference."""

import re
from typing import NamedTuple

from initializer.core.errors import BadConfig
from initializer.core.types import Checksum
from initializer.core.urls import Url
from initializer.sources import rest

DOCKER_HUB = "registry-1.docker.io"

_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(
    rf"(?:(?P<host>(?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::\d+)?)/)?(?P<repository>{_PART}(?:/{_PART})*)"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?(?:@(?P<digest>\w+:\w+))?",
    re.ASCII,
)


class Reference(NamedTuple):
    host: str
    repository: str
    # A tag or a digest.
    target: str


def parse_reference(url: Url) -> Reference:
    match = _REFERENCE.fullmatch(url.reveal().partition(":")[2].strip("/"))
    if not match:
        raise BadConfig(
            f"{url} is not an image reference",
            "write it as oci://registry/repository[:tag|@sha256:digest], with the repository in lower case.",
        )
    host, repository = (match["host"] or "").lower(), match["repository"]
    if host != "localhost" and not re.search("[.:]", host):
        # As for a container runtime, a first part that is no host name belongs to a Docker Hub name.
        host, repository = DOCKER_HUB, f"{host}/{repository}".lstrip("/")
    host = canonical_host(host)
    if host == DOCKER_HUB and "/" not in repository:
        repository = f"library/{repository}"
    if match["digest"]:
        parse_digest(match["digest"])
    return Reference(host, repository, match["digest"] or match["tag"] or "latest")


def canonical_host(host: str) -> str:
    return DOCKER_HUB if host in ("docker.io", "index.docker.io") else host


def parse_digest(digest: str) -> Checksum:
    algorithm, _, digits = digest.partition(":")
    checksum = rest.hex_checksum("sha512" if algorithm == "sha512" else "sha256", digits)
    if not checksum or checksum.algorithm != algorithm:
        raise BadConfig(
            f"{rest.excerpt(digest)} is not a digest that can be checked",
            "use a whole sha256: or sha512: one.",
        )
    return checksum
