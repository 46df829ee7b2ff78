"""Recognises a model, and arranges it for a server. Reads files and changes none."""

import os
import re
from collections.abc import Callable, Collection
from typing import BinaryIO

from initializer import formats, servers
from initializer.core.errors import BadConfig
from initializer.core.layout import Layout
from initializer.core.settings import Settings
from initializer.layout.api import Arrangement, Tree
from initializer.layout.check import examine
from initializer.layout.prune import unneeded

__all__ = ["Arrangement", "Layout", "Tree", "check_settings", "companions", "examine", "unneeded"]


def companions(name: str, open: Callable[[str], BinaryIO]) -> Collection[str]:
    """The files that a lone file refers to, such as an ONNX graph's external data, relative to its directory."""
    kind = "openvino" if name.endswith(".xml") else formats.kind_by_name(name)
    if kind not in ("onnx", "gguf", "openvino"):
        return ()
    with open(name) as file:
        size = file.seek(0, os.SEEK_END)
    return [path for path in formats.references(name, size, open, kind) if path != name]


def check_settings(settings: Settings) -> None:
    """Raise BadConfig for a layout option that cannot be used, before anything is fetched."""
    if settings.server and servers.canonical(settings.server) not in servers.NAMES:
        raise BadConfig(
            f"there is no server named {settings.server!r}",
            f"set --server (STORAGE_SERVER) to one of {', '.join(servers.NAMES)}.",
        )
    if settings.model_name is not None and not re.fullmatch(servers.MODEL_NAME, settings.model_name):
        raise BadConfig(
            f"{settings.model_name!r} cannot be a model's name",
            "set --model-name (STORAGE_MODEL_NAME) to letters, digits, '.', '_' and '-', "
            "starting with a letter or a digit.",
        )
    if settings.version_policy is not None:
        from initializer.servers.triton.version_policy import VersionPolicy

        VersionPolicy.parse(settings.version_policy)
        if settings.server and servers.canonical(settings.server) != "triton":
            raise BadConfig(
                f"--version-policy (STORAGE_VERSION_POLICY) is for Triton, not for {settings.server}",
                "remove one of the two.",
            )
    if settings.runtime is not None:
        from initializer.layout.runtime import parse_pins

        parse_pins(settings.runtime)
