"""Temporary: the old name."""

from initializer.pipeline.publishing import BuiltModel as Outcome

__all__ = ["Outcome"]
