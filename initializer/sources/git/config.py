"""Reads a file in git's configuration format that a repository holds."""

import io

from dulwich.config import ConfigFile


def parse_config(content: bytes) -> ConfigFile:
    """Files that it includes are not read, and a malformed file is an empty one."""
    try:
        return ConfigFile.from_file(io.BytesIO(content), file_opener=lambda _: io.BytesIO())
    except ValueError:
        return ConfigFile()
