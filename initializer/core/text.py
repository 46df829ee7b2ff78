"""Formats lists and sizes for messages."""

from collections.abc import Iterable


def abbreviate_list(items: Iterable[object], most: int = 10, separator: str = ", ") -> str:
    """Join the first few items and count the rest, so that a message stays readable."""
    every = list(items)
    hidden = len(every) - most
    return separator.join(map(str, every[:most])) + (f" and {hidden} more" if hidden > 0 else "")


def human_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
