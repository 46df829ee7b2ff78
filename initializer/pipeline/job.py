"""Temporary: the old name."""

from initializer.pipeline.setup import Job

__all__ = ["Job"]
