"""Temporary: the old name."""

from initializer.pipeline.wait import is_incidental

__all__ = ["is_incidental"]
