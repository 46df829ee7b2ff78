"""What goes into a layout check, and what comes out."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import BinaryIO

from initializer.core.layout import Discovered, Layout


@dataclass(frozen=True)
class Tree:
    """A model, wherever its bytes are."""

    # Size by path, relative to DEST.
    files: Mapping[str, int]
    # A seekable reader. Raises OSError where bytes are not to be had, as during `plan`.
    open: Callable[[str], BinaryIO]
    # Directories that the source declares, empty ones included.
    directories: Collection[str] = ()
    # Names at the top of DEST that are not ours and will stay. A directory's ends in "/".
    foreign: Collection[str] = ()
    # The last part of the source's path, as a default for the model's name.
    name_hint: str = ""
    # The files came out of an archive.
    unpacked: bool = False
    # The directory of each SRC DEST pair that fills this tree; "" is the top.
    pairs: Collection[str] = ("",)
    # The last part of DEST.
    mount_name: str = ""
    # The run has other pairs, in this tree or in another.
    one_of_several: bool = False
    # Another tree of the run is the server's model directory, so this one is not held to the server's rules.
    auxiliary: bool = False
    # What the pod showed of its server.
    discovered: Discovered | None = None


@dataclass(frozen=True)
class Arrangement:
    """Applied in this order: drops and moves (all at once, by source path), then writes and directories."""

    layout: Layout
    moves: Mapping[str, str] = field(default_factory=dict)
    drops: Collection[str] = ()
    # New content by final path.
    writes: Mapping[str, bytes] = field(default_factory=dict)
    # Empty directories to create, by final path.
    directories: Collection[str] = ()
