"""Reads model files far enough to identify and check them. Nothing in a file is run or imported."""

from initializer.formats.checking import Checked, check, references
from initializer.formats.kinds import UNKNOWN, identify, kind_by_name
from initializer.formats.reading import Open

__all__ = ["UNKNOWN", "Checked", "Open", "check", "identify", "kind_by_name", "references"]
