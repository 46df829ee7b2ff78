"""Runs `releases`, and prints them as a table."""

from initializer.cli.arguments import Invocation
from initializer.cli.console import show
from initializer.commands.releases import list_releases
from initializer.core import documents
from initializer.core.environment import Environment
from initializer.core.log import human_size, printable
from initializer.core.release import hex_of
from initializer.sources.target import Release

_DIGEST_DIGITS = 12


def run(invocation: Invocation, env: Environment) -> None:
    releases = list_releases(invocation.operands[0], invocation.settings, env)
    if invocation.json:
        show(documents.to_json(releases, indent=2))
    else:
        show("\n".join([_row("", "DATE", "SOURCE DIGEST", "SIZE", "URI"), *map(_describe, releases)]))


def _describe(release: Release) -> str:
    digest = f"sha256:{hex_of(release.source_digest)[:_DIGEST_DIGITS]}"
    return _row("*" * release.current, release.date or "-", digest, human_size(release.size), release.uri)


def _row(mark: str, date: str, digest: str, size: str, uri: str) -> str:
    return printable(f"{mark:1} {date:20}  {digest:19}  {size:>10}  {uri}")
